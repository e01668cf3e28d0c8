"""One contender's client. It reads a turn from each line of its input, and prints what that took.

It imports only its own client, as Temporal's needs other versions of our libraries.
"""

import asyncio
import hashlib
import io
import json
import os
import random
import sys
import time
from contextlib import AsyncExitStack
from functools import cache

import uvloop

MIB = 1 << 20


async def blocking_client(_, url, key):
    from coatcheck import Client

    client = Client(url, key=key)

    async def write(content):
        return client.put(content)

    async def read(envelope):
        return client.get(envelope)

    return write, read


async def async_client(opened, url, key):
    from coatcheck import AsyncClient

    client = await opened.enter_async_context(AsyncClient(url, key=key))
    return client.put, client.get


async def webdav(_, port):
    import urllib3

    pool = urllib3.HTTPConnectionPool("127.0.0.1", port, retries=False)

    async def write(content):
        name = hashlib.sha256(content).hexdigest()
        assert pool.urlopen("PUT", f"/{name}", content).status == 201
        return name

    async def read(name):
        content = pool.urlopen("GET", f"/{name}").data
        assert hashlib.sha256(content).hexdigest() == name
        return content

    return write, read


async def async_webdav(opened, port):
    import aiohttp

    session = await opened.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}", read_bufsize=MIB))

    async def write(content):
        name = hashlib.sha256(content).hexdigest()
        async with session.put(f"/{name}", data=content) as reply:
            assert reply.status == 201
        return name

    async def read(name):
        async with session.get(f"/{name}") as reply:
            content = await reply.read()
        assert hashlib.sha256(content).hexdigest() == name
        return content

    return write, read


async def nats_objects(opened, port):
    import nats

    connection = await nats.connect(f"nats://127.0.0.1:{port}")
    opened.push_async_callback(connection.close)
    bucket = await connection.jetstream(timeout=120).create_object_store("bench")

    async def write(content):
        name = os.urandom(8).hex()
        # Fewer chunks are quicker, and a message is at most 1 MiB by default.
        options = nats.js.api.ObjectMetaOptions(max_chunk_size=MIB // 2)
        return await bucket.put(name, content, nats.js.api.ObjectMeta(name=name, options=options))

    async def read(stored):
        if stored.size <= 2 * MIB:
            return (await bucket.get(stored.name)).data
        await bucket.get(stored.name, writeinto=(buffer := io.BytesIO()))  # without it, the time is quadratic
        return buffer.getvalue()

    return write, read


async def temporal_driver(opened, endpoint, access_key, secret_key, bucket):
    import aioboto3
    from aiobotocore.config import AioConfig
    from temporalio.api.common.v1 import Payload
    from temporalio.contrib.aws.s3driver import S3StorageDriver
    from temporalio.contrib.aws.s3driver.aioboto3 import new_aioboto3_client
    from temporalio.converter import StorageDriverRetrieveContext, StorageDriverStoreContext

    config = AioConfig(request_checksum_calculation="when_required", response_checksum_validation="when_required")
    session = aioboto3.Session(access_key, secret_key, region_name="us-east-1")
    s3 = await opened.enter_async_context(session.client("s3", endpoint_url=endpoint, config=config))
    driver = S3StorageDriver(new_aioboto3_client(s3), bucket, max_payload_size=1024 * MIB)

    async def write(content):
        return await driver.store(StorageDriverStoreContext(), [Payload(data=content)])

    async def read(claims):
        return (await driver.retrieve(StorageDriverRetrieveContext(), claims))[0].data

    return write, read


@cache
def orders_json(size):
    def order(number):
        lines = [{"sku": f"SKU-{random.randrange(10**6)}", "price": random.randrange(99_999) / 100} for _ in range(3)]
        return {"id": number, "email": f"{os.urandom(5).hex()}@example.com", "status": "shipped", "lines": lines}

    return json.dumps(list(map(order, range(size // 150)))).encode()[:size]


CONTENTS = {
    "random": os.urandom,
    "json": lambda size: os.urandom(8).hex().encode() + memoryview(orders_json(size))[16:],
}


async def take_turn(write, read, size, calls, content="random", reads=1, at_once=1):
    waiting, times = [CONTENTS[content](size) for _ in range(calls)], []

    async def work():
        while waiting:
            sent, started = waiting.pop(), time.perf_counter()
            claim = await write(sent)
            for _ in range(reads):
                received = await read(claim)
            times.append(time.perf_counter() - started)
            assert not reads or len(received) == size

    cpu, started = time.process_time(), time.perf_counter()
    await asyncio.gather(*(work() for _ in range(at_once)))
    return {"times": times, "seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu}


async def main(kind, options):
    async with AsyncExitStack() as opened:
        write, read = await globals()[kind](opened, **json.loads(options))
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await take_turn(write, read, **json.loads(line))), flush=True)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
