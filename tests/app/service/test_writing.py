import asyncio
import os
import threading
from itertools import cycle
from types import SimpleNamespace

import pytest

from coatcheck.holding import Holding
from coatcheck.units import MIB
from coatcheck_app.api import uploads
from coatcheck_app.api.context import Worker
from coatcheck_app.api.threads import Threads
from coatcheck_app.catalog import schema
from coatcheck_app.service import reading
from coatcheck_app.service.checking_in import Upload
from tests.support.inspecting import HOUR


def new_upload(core):
    return Upload(core, "acme", Holding(HOUR), core.database.read(lambda session: session.now))


@pytest.mark.parametrize("sizes", [[1000, MIB], [MIB], [0, MIB - 1, 2], [3 * MIB + 5]])
def test_chunks_of_any_size_make_the_same_frames(core, sizes):
    content, upload, sent = os.urandom(4 * MIB + 9), new_upload(core), 0
    for size in cycle(sizes):
        if sent + size > len(content):
            break
        upload.hash(chunks := [content[sent : sent + size]])
        upload.write(chunks)
        sent += size
    payload = upload.finish(content[sent:])
    assert [len(frame) for frame in core.reader(payload.blob, use_cache=False).frames()] == [MIB] * 4 + [9]
    assert b"".join(reading.read(core, payload, 2 * MIB - 3, 2 * MIB + 3)) == content[2 * MIB - 3 : 2 * MIB + 3]


def test_an_upload_that_is_cancelled_twice_in_mid_write_gives_back_its_key_and_bytes(core, monkeypatch):
    store, writing, go_on = core.sites.named("default").store, threading.Event(), threading.Event()
    create = store.create
    monkeypatch.setattr(store, "create", lambda *arguments: (writing.set(), go_on.wait(), create(*arguments))[-1])

    async def body():
        for _ in range(20):
            yield bytes(MIB)

    async def cancel():
        with Threads(4) as threads:
            worker = Worker(core, threads, threads)
            request = SimpleNamespace(scope={"state": {"worker": worker}})
            task = asyncio.create_task(uploads._receive(worker, request, new_upload(core), body()))
            await asyncio.to_thread(writing.wait)
            for _ in range(2):
                task.cancel()
                await asyncio.sleep(0.01)
            go_on.set()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(cancel())
    core.leases.close()
    with core.database.engine.connect() as connection:
        assert {row.state for row in connection.execute(schema.loose_keys.select())} == {"recheck"}
    assert list(store.scan()) == []
