"""Settings, content and observations that the tests of several stores and replicas share."""

import base64
import json
import os
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from coatcheck_stores import open_store
from tests.support.raw_http import RawHttp

ADMIN_KEY = secrets.token_hex(16)


def layout(*rules, **stores):
    """Settings for these stores, each a URL or a table, and these placement rules, each a table or a store's name."""
    tables = {name: {"url": store} if isinstance(store, str) else store for name, store in stores.items()}
    placement = [{"store": rule} if isinstance(rule, str) else rule for rule in rules]
    return {"stores": json.dumps(tables), "placement": json.dumps(placement)}


def bucket_url(s3, bucket=None, address=None):
    address = address or f"127.0.0.1:{s3.port}"
    return f"minio://{s3.access_key}:{s3.secret_key}@{address}/{bucket or s3.new_bucket()}"


def redis_url(redis_server):
    return f"{redis_server.url}?prefix={secrets.token_hex(4)}:"


def new_master_key():
    return base64.b64encode(os.urandom(32)).decode()


def compressible(size):
    return (f"{secrets.token_hex(8)} is in plain sight. ".encode() * (size // 32 + 1))[:size]


def blobs_in(url):
    """Each key's size."""
    with closing(open_store(url)) as store:
        return dict(store.scan())


def files_in(folder):
    return sorted(folder.glob("??/*"))


def by_content(paths):
    """Plain blobs of text, by what comes before their trailers."""
    return {path.read_bytes().partition(b"[")[0].decode(): path for path in paths}


def flip_a_bit(path, position=0):
    with path.open("r+b") as file:
        file.seek(position)
        flipped = bytes([file.read(1)[0] ^ 1])
        file.seek(position)
        file.write(flipped)


def raw(service, tenant=None):
    return RawHttp(service.url, service.key, tenant)


def values(batch):
    return [result.value for result in batch]


def path_of(envelope):
    return f"/v1/payloads/{envelope.payload.digest}"


def report(service, *command, status=0):
    """What a command prints with `--json`."""
    result = service.cli(*command, "--json", check=False)
    assert result.returncode == status, result.stderr.decode()
    return json.loads(result.stdout)


def refusal(service, *command):
    result = service.cli(*command, check=False, timeout=60)
    assert result.returncode == 1, result.stdout.decode()
    assert b"Traceback" not in result.stderr
    return result.stderr.decode()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return outcome


@contextmanager
def repeating(*actions):
    """Each action runs over and over in a thread of its own, at least once. A failure is raised at the end."""
    stop = threading.Event()

    def repeat(action):
        action()
        while not stop.wait(0.01):
            action()

    with ThreadPoolExecutor(len(actions)) as pool:
        loops = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            stop.set()
        for loop in loops:
            loop.result()
