import asyncio
import json
import secrets
from contextlib import asynccontextmanager

import confluent_kafka
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka import TopicPartition as AsyncPartition
from confluent_kafka import OFFSET_INVALID, SerializingProducer, TopicPartition
from confluent_kafka.serialization import MessageField, SerializationContext, StringDeserializer, StringSerializer

from coatcheck import AsyncClient, Envelope, GoneError, InvalidRequestError, UnavailableError
from coatcheck.errors import ConfigurationError
from coatcheck.integrations.aiokafka import AsyncDeserializer, AsyncSerializer
from coatcheck.integrations.kafka import Consumer, Deserializer, Serializer, UnreadableRecordError
from tests.support.service_process import ServiceProcess

LARGE = bytes(range(256)) * 4096
DAY = 86_400


@pytest.fixture
def topic():
    return f"topic-{secrets.token_hex(4)}"


@pytest.fixture
def serializer(cc):
    return Serializer(cc, retention="7d")


@pytest.fixture
def produce(kafka, topic):
    def produce(serializer, values, **options):
        producer = SerializingProducer({"bootstrap.servers": kafka.address, "value.serializer": serializer})
        for value in values:
            producer.produce(topic, value=value, partition=0, **options)
        assert producer.flush(60) == 0
        producer.close()

    return produce


@pytest.fixture
def consumer(kafka, topic):
    def consumer(deserializer=None, **more):
        config = {"bootstrap.servers": kafka.address, "group.id": topic, "auto.offset.reset": "earliest"}
        config |= {"fetch.wait.max.ms": 10, **more}
        made = Consumer(config, deserializer) if deserializer else confluent_kafka.Consumer(config)
        made.assign([TopicPartition(topic, 0)])
        return made

    return consumer


def take(consumer, count):
    records = []
    while len(records) < count:
        records += consumer.consume(count - len(records), 0.1)
    return records


def values(records):
    return [record.value() for record in records]


def committed(consumer, topic):
    with consumer() as reader:
        return reader.committed([TopicPartition(topic, 0)], 60)[0].offset


def test_a_small_record_and_a_tombstone_are_untouched_and_the_key_never_changes(produce, consumer, serializer, cc):
    sent = [b"small", None, b"", LARGE]
    produce(serializer, sent, key=b"key", headers={"h": b"v"})
    with consumer(**{"group.id": "raw"}) as raw, consumer(Deserializer(cc)) as ours:
        on_the_wire, resolved = take(raw, 4), take(ours, 4)
    assert values(on_the_wire)[:3] == sent[:3]
    assert Envelope.parse(on_the_wire[3].value()).payload.size == len(LARGE)
    assert [(each.key(), each.value(), each.headers()) for each in resolved] == [
        (b"key", value, [("h", b"v")]) for value in sent
    ]


def test_small_records_keys_and_tombstones_make_no_call_even_with_control(cut_off, topic):
    serializer, deserializer = Serializer(cut_off, retention="1d"), Deserializer(cut_off)
    assert deserializer(serializer(b"small")) == b"small"
    with cut_off.context(control={"item": {"id": "page-3", "document_id": "doc-7"}}):
        assert (serializer(None), serializer.key(), serializer.key("fan-in")) == (None, b"page-3", b"doc-7")
        assert serializer(LARGE, SerializationContext(topic, MessageField.KEY)) == LARGE
        wire = serializer(b"\xff")
    assert (Envelope.parse(wire).control.item.id, deserializer(wire)) == ("page-3", b"\xff")
    with pytest.raises(UnavailableError):
        serializer(LARGE)


def test_50_mib_arrive_whole(produce, consumer, serializer, cc, huge_text):
    produce(serializer, [huge_text.encode()])
    with consumer(Deserializer(cc)) as reader:
        assert values(take(reader, 1)) == [huge_text.encode()]


def test_1000_mixed_records_arrive_unchanged_through_inner_serializers(produce, consumer, cc, mixed_texts):
    produce(Serializer(cc, StringSerializer(), retention="7d", budget=4096), mixed_texts)
    with consumer(Deserializer(cc, StringDeserializer())) as reader:
        assert values(take(reader, 1000)) == mixed_texts


def test_a_value_that_is_an_envelope_arrives_as_one(serializer, cc):
    envelope = cc.put(b"inner").to_json()
    assert Deserializer(cc)(serializer(envelope)) == envelope


def test_a_value_that_is_not_bytes_and_a_missing_retention_are_refused(serializer, cc):
    with pytest.raises(TypeError, match="serialize it first"):
        serializer({"a": 1})
    with pytest.raises(InvalidRequestError, match="not a duration"):
        Serializer(cc, retention=None)


def test_the_hold_outlives_the_retention_and_the_last_segment(cc, topic, shared_service):
    wire = Serializer(cc, retention="60d")(LARGE, SerializationContext(topic, MessageField.VALUE))
    shared_service.advance(67 * DAY)
    assert Deserializer(cc)(wire) == LARGE
    shared_service.advance(2 * DAY)
    with pytest.raises(GoneError):
        Deserializer(cc)(wire)


def test_a_compacted_topics_payloads_stay_until_its_prefix_is_released(cc, topic, shared_service):
    serializer = Serializer(cc, retention="never")
    with cc.context(hold="audit"):
        serializer(LARGE, SerializationContext(topic, MessageField.VALUE))
    holds = [(hold.name, hold.expires_at) for hold in cc.list_holds().items]
    assert holds == [("audit", None), (f"kafka/{topic}", None)]
    assert cc.release_holds(prefix=serializer.hold_prefix(topic)).released == 1


def test_an_outage_neither_skips_nor_commits_a_record(produce, consumer, topic, tmp_path, caplog):
    with ServiceProcess(tmp_path) as service, service.client(retries=0) as cc:
        produce(Serializer(cc, retention="1d"), [b"before", LARGE, b"after"])
        service.stop()
        with consumer(Deserializer(cc)) as reader:
            assert values(take(reader, 1)) == [b"before"]
            while "waiting for the service" not in caplog.text:
                assert reader.poll(0.1) is None
        assert committed(consumer, topic) == 1
        with consumer(Deserializer(cc)) as reader:
            caplog.clear()
            while "waiting for the service" not in caplog.text:
                assert reader.consume(2, 0.1) == []
            service.start()
            assert values(take(reader, 2)) == [LARGE, b"after"]
    assert committed(consumer, topic) == 3


def test_one_erased_record_of_ten_is_a_typed_error_and_is_not_committed(produce, consumer, serializer, cc, topic):
    sent = [LARGE + bytes([n]) for n in range(10)]
    produce(serializer, sent)
    cc.erase(cc.put(sent[4]))
    with consumer(Deserializer(cc)) as reader:
        assert values(take(reader, 4)) == sent[:4]
        with pytest.raises(UnreadableRecordError, match=r"\[0\]@4") as caught:
            take(reader, 6)
        assert (type(caught.value.__cause__), caught.value.record.offset()) == (GoneError, 4)
        assert reader.commit(asynchronous=False)[0].offset == 4
        assert values(take(reader, 5)) == sent[5:]


def test_a_batch_stops_before_a_bad_record_and_loses_none_after_it(produce, consumer, cc):
    produce(None, [b"1", b"2", b"{", b"4"])
    with consumer(Deserializer(cc, lambda value, _: json.loads(value))) as reader:
        assert values(reader.consume(4, 60)) == [1, 2]
        with pytest.raises(UnreadableRecordError):
            reader.consume(2, 60)
        assert values(take(reader, 1)) == [4]


def test_a_caller_who_stores_offsets_is_left_to_it(produce, consumer, cc, topic):
    produce(None, [b"x"])
    with consumer(Deserializer(cc), **{"enable.auto.offset.store": "false"}) as reader:
        take(reader, 1)
    assert committed(consumer, topic) == OFFSET_INVALID


@asynccontextmanager
async def async_consumer(kafka, topic):
    options = {"enable_auto_commit": False, "auto_offset_reset": "earliest", "fetch_max_wait_ms": 10}
    async with AIOKafkaConsumer(bootstrap_servers=kafka.address, **options) as consumer:
        consumer.assign([AsyncPartition(topic, 0)])
        yield consumer


def test_the_async_pair_carries_every_kind_of_record(kafka, topic, shared_service, tenant, huge_text):
    sent = [b"small", None, b'{"coatcheck":"v1"}', huge_text.encode()]

    async def round_trip():
        async with shared_service.client(AsyncClient, tenant=tenant) as cc:
            serialize, deserializer = AsyncSerializer(cc, retention="1d"), AsyncDeserializer(cc)
            async with AIOKafkaProducer(bootstrap_servers=kafka.address) as producer:
                await producer.send_and_wait(topic, b'{"coatcheck":"v9"}', partition=0)
                for value in sent:
                    await producer.send_and_wait(topic, await serialize(value, topic), key=b"key", partition=0)
            async with async_consumer(kafka, topic) as consumer:
                with pytest.raises(UnreadableRecordError, match="v9"):
                    await deserializer.getone(consumer)
                return [await deserializer.getone(consumer) for _ in sent]

    assert [(record.key, record.value) for record in asyncio.run(round_trip())] == [(b"key", each) for each in sent]


def test_an_async_consumer_stays_before_a_record_in_an_outage_and_refuses_auto_commit(
    kafka, topic, produce, serializer, shared_service, tenant, dead_url, caplog
):
    async def read():
        async with (
            AsyncClient(dead_url, key="unused", tenant=tenant, retries=0) as cut_off,
            shared_service.client(AsyncClient, tenant=tenant) as cc,
            async_consumer(kafka, topic) as consumer,
        ):
            automatic = AIOKafkaConsumer(bootstrap_servers=kafka.address, group_id="group")
            with pytest.raises(ConfigurationError, match="enable_auto_commit=False"):
                await AsyncDeserializer(cc).getone(automatic)
            await automatic.stop()
            waiting = asyncio.create_task(AsyncDeserializer(cut_off).getone(consumer))
            while caplog.text.count("waiting for the service") < 2:
                assert not (await asyncio.wait([waiting], timeout=0.05))[0]
            waiting.cancel()
            await asyncio.wait([waiting])
            return await AsyncDeserializer(cc).getone(consumer)

    produce(serializer, [LARGE, b"after"])
    assert asyncio.run(read()).value == LARGE


def test_the_example_runs(kafka, topic, run_example):
    assert run_example("kafka_round_trip.py", kafka.address, topic) == "received 5000000 bytes\n"


@pytest.mark.parametrize("first", [b"good", b"bad"])
def test_a_partition_that_is_taken_away_costs_the_others_no_record(kafka, cc, consumer, topic, first):
    producer = confluent_kafka.Producer({"bootstrap.servers": kafka.address})
    for partition in (0, 0, 1, 1):
        producer.produce(topic, first, partition=partition)
    assert producer.flush(60) == 0
    producer.close()
    lost = []

    def read(value, _):
        if lost:
            return value
        lost.append(0)
        reader.incremental_unassign([TopicPartition(topic, 0)])
        if value == b"bad":
            raise UnavailableError("down")
        return value

    with consumer(Deserializer(cc, read)) as reader:
        reader.incremental_assign([TopicPartition(topic, 1)])
        records = reader.consume(4, 60)
        records += take(reader, 0 if records else 2)
        assert [each.offset() for each in records if each.partition() == 1] == [0, 1]


def test_a_forwarded_envelopes_payload_is_held_for_as_long_as_the_topic_keeps_it(serializer, cc, topic, shared_service):
    sent = cc.put(LARGE, ttl="1h").to_json()
    wire = serializer(sent, SerializationContext(topic, MessageField.VALUE))
    shared_service.advance(14 * DAY)
    assert (Deserializer(cc)(wire), cc.get(sent), cc.get(wire)) == (sent, LARGE, LARGE)
    assert cc.release_holds(prefix=serializer.hold_prefix(topic)).released == 1


def test_a_rolling_deploy_and_its_rollback(produce, consumer, serializer, cc):
    produce(None, [b"from an old producer"])
    produce(serializer, [b"small", LARGE])
    produce(None, [b"rolled back"])
    sent = [b"from an old producer", b"small", LARGE, b"rolled back"]
    with consumer(**{"group.id": "old"}) as old, consumer(Deserializer(cc)) as new:
        assert [value in sent for value in values(take(old, 4))] == [True, True, False, True]
        assert values(take(new, 4)) == sent
