"""The snippets in docs/integrations, given the names that they leave to the reader."""

import ast
import asyncio
import os
from functools import partial
from unittest.mock import Mock

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka import TopicPartition as Place
from confluent_kafka import SerializingProducer, TopicPartition

from coatcheck import AsyncClient
from tests.support.pages import blocks

LARGE = os.urandom(1 << 20).hex()


@pytest.fixture(autouse=True)
def _default_client(service_env, monkeypatch):
    for name in ("COATCHECK_URL", "COATCHECK_KEY"):
        monkeypatch.setenv(name, service_env[name])


def snippets(page):
    return blocks(f"docs/integrations/{page}.md", "py")


def run(snippet, names):
    """Gives something to await, if the snippet awaits."""
    return eval(compile(snippet, "snippet", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)


def test_the_sqs_page_publishes_a_report_that_its_handler_reads(moto, cc, capsys):
    topic = moto.client("sns").create_topic(Name="reports")["TopicArn"]
    names = {"boto3": moto, "topic": topic, "report": LARGE}
    run("\n".join(snippets("sqs")), names)
    assert {hold.name.rpartition("/")[2] for hold in cc.list_holds().items} >= {"billing", "audit"}
    record = {"eventSource": "aws:sqs", "messageId": "1", "body": cc.put(LARGE).to_json().decode()}
    assert names["handler"]({"Records": [record]}, None) == {"batchItemFailures": []}
    assert capsys.readouterr().out == f"{len(LARGE)}\n"


def test_the_kafka_page_carries_a_large_record_and_releases_it(kafka, cc):
    set_up, holds, _ = snippets("kafka")
    config = {"bootstrap.servers": kafka.address, "group.id": "page", "log_level": 3}
    names = {"cc": cc, "config": config, "SerializingProducer": SerializingProducer}
    run(set_up, names)
    with names["producer"] as producer, names["consumer"] as consumer:
        producer.produce("scans", value=LARGE.encode(), partition=0)
        assert producer.flush(60) == 0
        consumer.assign([TopicPartition("scans", 0, 0)])
        assert consumer.poll(60).value() == LARGE.encode()
    run(holds, names | {"serializer": names["Serializer"](cc, retention="7d")})
    assert [hold.released_at is not None for hold in cc.list_holds().items] == [True]


def test_the_kafka_page_does_so_with_aiokafka(kafka):
    async def follow():
        consumer = AIOKafkaConsumer(bootstrap_servers=kafka.address, group_id="ocr", enable_auto_commit=False)
        async with AsyncClient() as cc, AIOKafkaProducer(bootstrap_servers=kafka.address) as producer, consumer:
            producer.send_and_wait = partial(producer.send_and_wait, partition=0)
            await producer.partitions_for("pages")
            consumer.assign([place := Place("pages", 0)])
            consumer.seek(place, 0)
            names = {"cc": cc, "producer": producer, "topic": "pages", "value": LARGE.encode(), "key": b"7"}
            await run(
                snippets("kafka")[2],
                names | {"handle": handled.append, "AIOKafkaConsumer": Mock(return_value=consumer)},
            )

    handled = []
    asyncio.run(follow())
    assert handled == [LARGE.encode()]
