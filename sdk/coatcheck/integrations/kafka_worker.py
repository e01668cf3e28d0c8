"""The step host as a Kafka worker, on aiokafka."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import IllegalStateError, KafkaError, MessageSizeTooLargeError, RecordListTooLargeError

from coatcheck.client.transport import run_blocking
from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, EnvelopeError, TenantMismatchError, TooLargeError, is_outage
from coatcheck.holding import ttl_text
from coatcheck.integrations.carrying import log
from coatcheck.integrations.topics import topic_hold, topic_lifetime
from coatcheck.integrations.worker_base import (
    PAUSE_AFTER_ERROR,
    Worker,
    is_hosts_outage,
    keep_failed,
    keep_result,
    key_of,
)
from coatcheck.lineage import Shape, broker_key, derive
from coatcheck.names import check_hold_prefix
from coatcheck.steps.host import StepHost
from coatcheck.steps.outcomes import StepResult, failure
from coatcheck.steps.retrying import settle, stopped_within
from coatcheck.units import Duration

_POLL_MS = 100
_MOST_RECORDS = 100
# Another try could not end otherwise, and would hold up the partition for ever.
_TOO_LARGE = (MessageSizeTooLargeError, RecordListTooLargeError)


class KafkaWorker(Worker):
    """Takes commands from one topic and sends results to another. Commands that fail for good go to `failed`."""

    def __init__(
        self,
        *,
        commands: str,
        results: str,
        failed: str,
        group_id: str,
        retention: Duration,
        segment: Duration = "7d",
        prefix: str = "kafka",
        step: str | None = None,
        attempts: int = 5,
        shape: Shape | None = None,
        consumer_options: Mapping[str, Any] | None = None,
        **connection: Any,
    ) -> None:
        """`retention` and `segment` cover `results` and `failed`. `connection` goes to both aiokafka clients."""
        super().__init__(connection.get("bootstrap_servers"), commands, results, failed, step)
        self._ttl, self._prefix = ttl_text(topic_lifetime(retention, segment)), check_hold_prefix(prefix)
        self._attempts, self._shape = attempts, shape
        self._connection = connection
        self._consuming: dict[str, Any] = {"auto_offset_reset": "earliest", "isolation_level": "read_committed"}
        self._consuming |= {**connection, **(consumer_options or {})}
        self._consuming |= {"group_id": group_id, "enable_auto_commit": False}

    async def serve(self, host: StepHost, stop: asyncio.Event) -> None:
        in_hand = _InHand()
        consumer = AIOKafkaConsumer(**self._consuming)
        consumer.subscribe([self._commands], listener=in_hand)
        async with AIOKafkaProducer(acks="all", **self._connection) as producer, consumer, asyncio.TaskGroup() as tasks:
            # Polling goes on while partitions are paused, so a long step or outage does not end the membership.
            while not stop.is_set():
                batches = await consumer.getmany(timeout_ms=_POLL_MS, max_records=_MOST_RECORDS)
                for partition, records in batches.items():
                    consumer.pause(partition)
                    work = self._work_through(host, consumer, producer, partition, records, stop)
                    in_hand.tasks[partition] = tasks.create_task(work)

    async def _work_through(
        self, host: StepHost, consumer: Any, producer: Any, partition: Any, records: list[Any], stop: asyncio.Event
    ) -> None:
        """In order. The results are in their topic before the commit, so a crash can only repeat a step."""
        with suppress(IllegalStateError):  # the partition has a new owner, who starts from the last commit
            for record in records:
                try:
                    if stop.is_set() or not await self._answered(host, producer, record, stop):
                        return
                    await consumer.commit({partition: record.offset + 1})
                except (KafkaError, CoatcheckError) as error:
                    log.error("cannot finish the command at %s@%d: %s", partition, record.offset, error)
                    consumer.seek(partition, record.offset)
                    await stopped_within(stop, PAUSE_AFTER_ERROR)
                    break
            consumer.resume(partition)

    async def _answered(self, host: StepHost, producer: Any, record: Any, stop: asyncio.Event) -> bool:
        if record.value is None:  # a tombstone is no command
            return True
        step = self._step or (dict(record.headers).get("step") or b"").decode(errors="replace")
        with host.client.context(ttl=self._ttl, hold=topic_hold(self._prefix, self._results)):
            if (result := await settle(host, record.value, step, self._attempts, stop)) is None:
                return False
        if result.outcome.status != "failed":
            try:
                await self._send_results(host, producer, record, result)
                return True
            except _TOO_LARGE:
                reason = f"a result is too large for the topic {self._results}: lower the step's budget"
                result = await _refusal(TooLargeError(reason), host, record.value, result)
            except CoatcheckError as error:  # a result cannot be held for as long as the topic keeps it
                if is_outage(error):
                    raise
                result = await _refusal(error, host, record.value, result)
        await self._set_aside(host, producer, record)
        await self._send_results(host, producer, record, result)
        return True

    async def _set_aside(self, host: StepHost, producer: Any, record: Any) -> None:
        hold = topic_hold(self._prefix, self._failed)
        send = partial(producer.send_and_wait, self._failed, key=record.key, headers=list(record.headers))
        await keep_failed(host, record.value, self._ttl, hold)
        try:
            await send(record.value)
        except _TOO_LARGE:
            try:
                stored = await host.in_thread(partial(self._stored, host, record.value, hold))
            except CoatcheckError as error:
                if is_hosts_outage(error, record.value):
                    raise
                place = f"{record.topic}[{record.partition}]@{record.offset}"
                log.error("the failed command at %s is too large to copy, and cannot be stored: %s", place, error)
            else:
                await send(stored.to_json())

    def _stored(self, host: StepHost, command: bytes, hold: str) -> Envelope:
        """In the command's tenant, if the host works for it."""
        tenant = None
        with suppress(EnvelopeError, TenantMismatchError):
            tenant = run_blocking(host.client._session.admit(Envelope.parse(command)))
        with host.client.context(tenant=tenant):
            return host.client.put(command, ttl=self._ttl, hold=hold)

    async def _send_results(self, host: StepHost, producer: Any, record: Any, result: StepResult) -> None:
        deliveries = []
        for envelope in result.envelopes:
            await keep_result(host, envelope, self._ttl, topic_hold(self._prefix, self._results))
            key = key_of(envelope, self._shape, lambda *how: broker_key(*how).encode(), record.key)
            deliveries.append(await producer.send(self._results, envelope.to_json(), key=key))
        await asyncio.gather(*deliveries)


async def _refusal(error: CoatcheckError, host: StepHost, message: bytes, result: StepResult) -> StepResult:
    """A failure in place of a result that cannot be sent."""
    command = await host.in_thread(partial(host._unforwarded, Envelope.parse(message)))
    if isinstance(command, StepResult):
        raise error  # it could be read a moment ago, so it is tried again
    return failure(error, derive(command.control, result.envelopes[0].control.execution.step_id), command.routing)


class _InHand(ConsumerRebalanceListener):  # type: ignore[misc]
    """Work on a partition ends when the partition is taken away."""

    def __init__(self) -> None:
        self.tasks: dict[TopicPartition, asyncio.Task[None]] = {}

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        for partition in revoked:
            if task := self.tasks.pop(partition, None):
                task.cancel()

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        """Each starts unpaused, at its last commit."""
