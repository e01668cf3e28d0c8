"""The least that a service on Granian can do and still lose nothing: hash, write and sync. No keys and no catalog."""

import hashlib
import os
from functools import cache
from pathlib import Path

from coatcheck.durable import sync_file, sync_folder
from coatcheck_app.api.threads import Threads


async def app(scope, receive, send):
    if scope["method"] == "PUT":
        chunks, left = [], int(dict(scope["headers"])[b"content-length"])
        while left:
            chunks.append((await receive())["body"])
            left -= len(chunks[-1])
        await _threads().run(_store, b"".join(chunks))
        status, body = 201, b""
    else:
        status, body = 200, Path(os.environ["BARE_FOLDER"], scope["path"][1:]).read_bytes()  # noqa: ASYNC240
    await send({"type": "http.response.start", "status": status, "headers": []})
    await send({"type": "http.response.body", "body": body})


@cache
def _threads():
    return Threads(64)


def _store(content):
    folder = os.environ["BARE_FOLDER"]
    with open(f"{folder}/{hashlib.sha256(content).hexdigest()}", "wb") as file:
        file.write(content)
        file.flush()
        sync_file(file.fileno())
    sync_folder(folder)
