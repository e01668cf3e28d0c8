"""What a large message costs with each integration, beside a plain `put` and `get` around the same calls."""

import asyncio
import json
import os
from contextlib import ExitStack
from functools import partial
from queue import Queue
from types import SimpleNamespace

from botocore.awsrequest import AWSResponse
from celery import Celery
from celery.contrib.testing.worker import start_worker
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, ExternalStorage

from bench.measuring import Targets, alternate, heading, in_scratch_folder, size_text, table
from coatcheck import AsyncClient
from coatcheck.integrations import celery, kafka, messages, sqs, temporal
from coatcheck.units import MIB
from tests.support.brokers import Moto
from tests.support.servers import Redis
from tests.support.service_process import ServiceProcess

ROUNDS = {2 * MIB: 150, 32 * MIB: 15}


def main(folder):
    cases = {
        "SQS, replies from memory": through_sqs,
        "Kafka's serializer and deserializer": through_kafka,
        "Celery, Redis and a worker": through_celery,
        "Temporal's converter": through_temporal,
        "`Packer`": through_packer,
    }
    targets, rows = Targets(), []
    with ServiceProcess(folder / "service", fence_interval=3) as service:
        for name, build in cases.items():
            with ExitStack() as stack:
                contenders = dict(zip(("plain", "ours"), build(stack, folder, service), strict=True))
                for size, rounds in ROUNDS.items():
                    times = alternate(contenders, partial(new_text, size), rounds)
                    ratio = times["ours"] / times["plain"]
                    rows.append(
                        [name, size_text(size), *(f"{1000 * each:.1f}" for each in times.values()), f"{ratio:.2f}"]
                    )
                    targets.at_most(f"{name}, {size_text(size)}: times the plain calls' time", ratio, 1.25, 1.1)
    heading("Large messages, sent and received: median ms")
    table(["Through", "Size", "`put` and `get`", "The integration", "Ratio"], rows)
    targets.report()


def new_text(size):
    return os.urandom(size // 2).hex()


def through_sqs(stack, folder, service):
    boto, cc = stack.enter_context(Moto(folder / "moto")).client("sqs"), stack.enter_context(service.client())
    queue, waiting = boto.create_queue(QueueName="bench")["QueueUrl"], []

    def answer(request, **_):
        if body := json.loads(request.body).get("MessageBody"):
            waiting.append({"Body": body, "ReceiptHandle": "handle"})
        reply = json.dumps({} if body else {"Messages": [waiting.pop()]}).encode()
        return AWSResponse(request.url, 200, {}, SimpleNamespace(stream=lambda: [reply]))

    for operation in ("SendMessage", "ReceiveMessage"):
        boto.meta.events.register(f"before-send.sqs.{operation}", answer)

    def carry(client, body):
        client.send_message(QueueUrl=queue, MessageBody=body)
        return client.receive_message(QueueUrl=queue)["Messages"][0]["Body"]

    return (
        lambda body: cc.get(carry(boto, cc.put(body).to_json().decode())).decode(),
        partial(carry, sqs.SqsClient(boto, cc)),
    )


def through_kafka(stack, _, service):
    cc = stack.enter_context(service.client())
    serializer, deserializer = kafka.Serializer(cc, retention="7d"), kafka.Deserializer(cc)
    return lambda body: cc.get(cc.put(body).to_json()), lambda body: deserializer(serializer(body))


def through_packer(stack, _, service):
    packer = messages.Packer(cc := stack.enter_context(service.client()), "bench")
    return lambda body: cc.get(cc.put(body).to_json()), lambda body: packer.unpack(packer.pack(body))


def through_celery(stack, folder, service):
    """Both serialize the argument, and one worker runs both tasks."""
    url, cc = (
        stack.enter_context(Redis(folder / "redis", "--appendonly", "no")).url,
        stack.enter_context(service.client()),
    )
    app, done = stack.enter_context(Celery("bench", broker=url, set_as_current=False)), Queue()
    celery.install(app, cc)

    @app.task(name="by_hand", shared=False, lazy=False)
    def by_hand(digest, size):
        envelope = model.model_copy(
            update={"payload": model.payload.model_copy(update={"digest": digest, "size": size})}
        )
        done.put(json.loads(cc.get(envelope)))

    @app.task(name="whole", shared=False, lazy=False)
    def whole(body):
        done.put(body)

    def plain(body):
        stored = cc.put(json.dumps(body)).payload
        by_hand.delay(stored.digest, stored.size)  # an envelope as an argument would be held
        done.get()

    model = cc.put(b"")
    stack.enter_context(start_worker(app, perform_ping_check=False))
    return plain, lambda body: (whole.delay(body), done.get())


def through_temporal(stack, _, service):
    loop, cc = stack.enter_context(asyncio.Runner()), service.client(AsyncClient)
    stack.callback(lambda: loop.run(cc.close()))
    bare = DataConverter()
    ours = DataConverter(external_storage=ExternalStorage(drivers=[temporal.Driver(cc, retention="30d")]))

    async def plain(body):
        (payload,) = await bare.encode([body])
        await bare.decode([Payload.FromString(await cc.get(await cc.put(payload.SerializeToString())))])

    async def converted(body):
        sent = await ours._external_store_payload_sequence(await ours.encode([body]))
        assert sent[0].ByteSize() < 4096
        await ours.decode(await ours._external_retrieve_payload_sequence(sent))

    return lambda body: loop.run(plain(body)), lambda body: loop.run(converted(body))


if __name__ == "__main__":
    in_scratch_folder(main)
