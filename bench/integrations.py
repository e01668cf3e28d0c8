"""What a small message costs with each integration, beside the same calls without it."""

import asyncio
import json
import secrets
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import confluent_kafka
import grpc
import nats
import temporalio.client
from botocore.awsrequest import AWSResponse
from celery import Celery
from temporalio.api.workflowservice import v1 as workflowservice
from temporalio.converter import DataConverter, ExternalStorage

from bench.measuring import alternate, heading, in_scratch_folder, require, size_text, table
from coatcheck import AsyncClient, Client
from coatcheck.integrations import celery, kafka, sqs, temporal
from coatcheck.integrations.messages import AsyncPacker
from coatcheck.units import KIB
from tests.support.brokers import MockKafka, Moto, Nats
from tests.support.servers import Redis

SIZES = (128, KIB, 16 * KIB)
ALLOWANCE, SHARE, MOST = 10e-6, 0.05, 1.1
# No service runs, so a call to one would end the benchmark.
NO_SERVICE = {"url": "unused", "tenant": "bench"}


def main(folder):
    rows, missed = [], []
    cases = {
        "SQS send and receive, replies from memory": (through_sqs, 1, 2000),
        "Kafka produce and poll, one at a time": (through_kafka, 1, 500),
        "Kafka produce and poll, 100 at a time": (through_kafka, 100, 60),
        "Celery publish, run and store, Redis": (through_celery, 1, 1000),
        "`AsyncPacker`, JetStream publish and receive": (through_nats, 1, 1000),
        "Temporal start and result, replies from memory": (through_temporal, 1, 1000),
        "Temporal's converter alone": (through_temporals_converter, 100, 60),
    }
    for name, (build, count, rounds) in cases.items():
        with ExitStack() as stack:
            contenders = {ours: build(stack, folder / f"{build.__name__}-{ours}", ours) for ours in (False, True)}
            for size in SIZES:
                times = alternate(contenders, partial(texts, count, size), rounds)
                plain, extra = times[False] / count, (times[True] - times[False]) / count
                allowed = max(ALLOWANCE, SHARE * plain)
                rows.append([name, size_text(size), *(f"{1e6 * each:.1f}" for each in (plain, extra, allowed))])
                rows[-1].append(f"{times[True] / times[False]:.2f}")
                if build is through_temporals_converter:  # a part of the call above, which has the target
                    rows[-1][-2:] = "", ""
                elif extra > allowed or times[True] > MOST * times[False]:
                    missed.append(f"{name} at {size_text(size)}")
    heading("Small messages through the integrations: median µs a message")
    table(["Calls", "Size", "Without coatcheck", "Added", "Allowed", "Ratio"], rows)
    require(not missed, f"at most 5% or 10 µs more, and at most 10%, for {'; '.join(missed)}")


def texts(count, size):
    """JSON of about this size."""
    return [
        json.dumps(
            {"orders": [{"id": secrets.token_hex(8), "state": "paid", "port": "Cork"} for _ in range(size // 61)]}
        )
        for _ in range(count)
    ]


def through_sqs(stack, folder, ours):
    """moto takes milliseconds to answer, and 5% of that would hide anything."""
    moto = stack.enter_context(Moto(folder))
    boto, reply = moto.client("sqs"), {}
    queue = boto.create_queue(QueueName="bench")["QueueUrl"]

    def answer(request, **_):
        return AWSResponse(request.url, 200, {}, SimpleNamespace(stream=lambda: [json.dumps(reply).encode()]))

    for operation in ("SendMessage", "ReceiveMessage"):
        boto.meta.events.register(f"before-send.sqs.{operation}", answer)
    client = sqs.SqsClient(boto, Client(**NO_SERVICE)) if ours else boto

    def run(bodies):
        for body in bodies:
            reply.clear()
            client.send_message(QueueUrl=queue, MessageBody=body)
            reply["Messages"] = [{"Body": body}]
            assert client.receive_message(QueueUrl=queue)["Messages"][0]["Body"] == body

    return run


def through_kafka(stack, folder, ours):
    common = {"bootstrap.servers": stack.enter_context(MockKafka()).address}
    config = common | {"group.id": "bench", "auto.offset.reset": "earliest", "fetch.wait.max.ms": 1}
    cc = Client(**NO_SERVICE)
    serializer = kafka.Serializer(cc, retention="7d") if ours else None
    producer = confluent_kafka.SerializingProducer(common | {"value.serializer": serializer})
    consumer = kafka.Consumer(config, kafka.Deserializer(cc)) if ours else confluent_kafka.Consumer(config)
    stack.callback(producer.close)
    producer.list_topics("bench", 60)
    stack.enter_context(consumer).assign([confluent_kafka.TopicPartition("bench", 0)])

    def run(bodies):
        values = [body.encode() for body in bodies]
        for value in values:
            producer.produce("bench", value=value, partition=0)
        producer.flush()
        for value in values:
            assert consumer.poll(60).value() == value

    return run


def through_celery(stack, folder, ours):
    url = stack.enter_context(Redis(folder, "--appendonly", "no")).url
    app = stack.enter_context(Celery("bench", broker=url, backend=url, set_as_current=False))
    app.conf.task_store_eager_result = True
    if ours:
        celery.install(app, Client(**NO_SERVICE))

    @app.task(name="echo", shared=False, lazy=False)
    def echo(text):
        return text

    def run(bodies):
        for body in bodies:
            echo.apply_async([body], ignore_result=True)
            assert app.backend.get_result(echo.apply([body]).id) == body

    return run


def through_nats(stack, folder, ours):
    loop, packer = stack.enter_context(asyncio.Runner()), AsyncPacker(AsyncClient(**NO_SERVICE), "bench")
    connection = loop.run(nats.connect(f"127.0.0.1:{stack.enter_context(Nats(folder)).port}"))
    stack.callback(lambda: loop.run(connection.close()))
    stream = connection.jetstream()
    loop.run(stream.add_stream(name="bench", subjects=["bench"]))
    subscription = loop.run(stream.subscribe("bench"))

    async def run(bodies):
        for body in map(str.encode, bodies):
            await stream.publish("bench", await packer.pack(body) if ours else body)
            message = await subscription.next_msg()
            assert (await packer.unpack(message.data) if ours else message.data) == body
            await message.ack()

    return lambda bodies: loop.run(run(bodies))


def temporals_converter(ours):
    storage = ExternalStorage(drivers=[temporal.Driver(AsyncClient(**NO_SERVICE), retention="30d")])
    return DataConverter(external_storage=storage if ours else None)


class EchoingTemporal(workflowservice.WorkflowServiceServicer):
    """Completes a workflow at once, with its input, and stores nothing."""

    async def StartWorkflowExecution(self, request, _):
        self.input = request.input
        return workflowservice.StartWorkflowExecutionResponse(run_id="run")

    async def GetWorkflowExecutionHistory(self, request, _):
        completed = {"workflow_execution_completed_event_attributes": {"result": self.input}}
        return workflowservice.GetWorkflowExecutionHistoryResponse(history={"events": [completed]})

    async def GetSystemInfo(self, request, _):
        return workflowservice.GetSystemInfoResponse()


def through_temporal(stack, folder, ours):
    async def connect():
        server = grpc.aio.server()
        workflowservice.add_WorkflowServiceServicer_to_server(EchoingTemporal(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        stack.callback(lambda: loop.run(server.stop(0)))
        return await temporalio.client.Client.connect(f"127.0.0.1:{port}", data_converter=temporals_converter(ours))

    async def run(bodies):
        for body in bodies:
            assert await client.execute_workflow("echo", body, id="bench", task_queue="bench") == body

    # One loop for both contenders, as gRPC has one poller a process.
    if not hasattr(stack, "loop"):
        stack.loop = stack.enter_context(asyncio.Runner())
    loop = stack.loop
    client = loop.run(connect())
    return lambda bodies: loop.run(run(bodies))


def through_temporals_converter(stack, folder, ours):
    """What is added is Temporal's own check of each payload: the driver is never called."""
    converter, loop = temporals_converter(ours), stack.enter_context(asyncio.Runner())

    async def run(bodies):
        for body in bodies:
            sent = await converter._external_store_payload_sequence(await converter.encode([body]))
            assert await converter.decode(await converter._external_retrieve_payload_sequence(sent)) == [body]

    return lambda bodies: loop.run(run(bodies))


if __name__ == "__main__":
    in_scratch_folder(main)
