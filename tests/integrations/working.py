"""A step host on each broker, in a thread, and a caller for it."""

import asyncio
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from confluent_kafka import Consumer, Producer, TopicPartition

from coatcheck import Envelope
from coatcheck.integrations.kafka_worker import KafkaWorker
from coatcheck.integrations.sqs_worker import SqsWorker

ROLES = ("commands", "results", "failed")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


@contextmanager
def serving(host, *transports):
    """Gives a function that asks the host to stop. Leaving the block waits for that."""
    loop, stop = asyncio.new_event_loop(), asyncio.Event()
    with ThreadPoolExecutor(1) as thread:
        served = thread.submit(loop.run_until_complete, host.aserve(*transports, stop=stop))
        try:
            yield lambda: loop.call_soon_threadsafe(stop.set)
        finally:
            loop.call_soon_threadsafe(stop.set)
            served.result()
            loop.close()


class Broker:
    def send(self, command, step=""):
        self.submit(command, step)
        return self.results()

    def results(self):
        wait_until(lambda: not self.unacknowledged())
        return [Envelope.parse(body) for _, body in self.drain("results")]


class OnSqs(Broker):
    def __init__(self, moto):
        self._sqs = moto.client("sqs")
        self.names = {
            role: self._sqs.create_queue(QueueName=f"{secrets.token_hex(6)}.fifo", Attributes={"FifoQueue": "true"})[
                "QueueUrl"
            ]
            for role in ROLES
        }

    def worker(self, **options):
        return SqsWorker(self._sqs, **{**self.names, "attempts": 2, "wait": 0, **options})

    def submit(self, command, step):
        self._sqs.send_message(
            QueueUrl=self.names["commands"],
            MessageBody=command.decode(),
            MessageAttributes={"step": {"DataType": "String", "StringValue": step}} if step else {},
            MessageGroupId="key",
            MessageDeduplicationId=secrets.token_hex(),
        )

    def unacknowledged(self):
        def count(name):
            reply = self._sqs.get_queue_attributes(QueueUrl=self.names["commands"], AttributeNames=[name])
            return int(reply["Attributes"][name])

        # In the order that a message passes through them, so that it cannot slip between the two.
        return count("ApproximateNumberOfMessages") or count("ApproximateNumberOfMessagesNotVisible")

    def drain(self, role):
        queue, found = self.names[role], []
        while messages := self._sqs.receive_message(QueueUrl=queue, AttributeNames=["All"]).get("Messages"):
            found.append((messages[0]["Attributes"]["MessageGroupId"], messages[0]["Body"].encode()))
            self._sqs.delete_message(QueueUrl=queue, ReceiptHandle=messages[0]["ReceiptHandle"])
        return found

    def close(self):
        self._sqs.close()


class OnKafka(Broker):
    def __init__(self, cluster, **names):
        self._address, self._group, self._sent = cluster.address, secrets.token_hex(6), 0
        self.names = {role: f"{role}-{self._group}" for role in ROLES} | names
        self._producer = Producer({"bootstrap.servers": self._address, "linger.ms": 0, "message.max.bytes": 3_000_000})
        self._reader = Consumer(
            {
                "bootstrap.servers": self._address,
                "group.id": self._group,
                "enable.auto.commit": False,
                "fetch.wait.max.ms": 10,
            }
        )
        self._read_up_to = {
            (topic, partition): 0
            for topic in self.names.values()
            for partition in self._producer.list_topics(topic, 60).topics[topic].partitions
        }

    def worker(self, **options):
        # The mock cluster takes a session's time to rebalance.
        quick = {"session_timeout_ms": 6000, "heartbeat_interval_ms": 200, "fetch_max_wait_ms": 20}
        options = {**self.names, "attempts": 2, "retention": "60d", "consumer_options": quick, **options}
        return KafkaWorker(group_id=self._group, bootstrap_servers=self._address, **options)

    def submit(self, command, step, producer=None):
        producer = self._producer if producer is None else producer
        producer.produce(self.names["commands"], command, b"key", partition=0, headers={"step": step})
        assert producer.flush(60) == 0
        self._sent += 1

    def unacknowledged(self):
        (committed,) = self._reader.committed([TopicPartition(self.names["commands"], 0)], 60)
        return self._sent - max(committed.offset, 0)

    def drain(self, role):
        found = []
        for (topic, partition), start in self._read_up_to.items():
            place = TopicPartition(topic, partition, start)
            if topic == self.names[role] and (end := self._reader.get_watermark_offsets(place, 60)[1]) > start:
                self._reader.assign([place])
                found += [(each.key().decode(), each.value()) for each in self._reader.consume(end - start, 60)]
                self._read_up_to[topic, partition] = end
        return found

    def close(self):
        self._reader.close()
        self._producer.close()
