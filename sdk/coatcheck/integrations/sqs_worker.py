"""The step host as an SQS worker."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from coatcheck.client.transport import run_blocking
from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, InvalidRequestError
from coatcheck.holding import ttl_text
from coatcheck.integrations import message_holds
from coatcheck.integrations.aws_bodies import MOST_ENTRIES, ticket_in
from coatcheck.integrations.aws_sending import group_id, target_hold
from coatcheck.integrations.carrying import DEFAULT_TTL, log
from coatcheck.integrations.sqs import SqsClient
from coatcheck.integrations.worker_base import PAUSE_AFTER_ERROR, Worker, keep_failed, keep_result, key_of
from coatcheck.lineage import Shape
from coatcheck.names import check_consumer
from coatcheck.steps.host import StepHost
from coatcheck.steps.retrying import settle, stopped_within
from coatcheck.units import Duration, parse_ttl
from coatcheck.values.wrapping import DEFAULT_BUDGET

Message = dict[str, Any]
_PAUSE_WHEN_EMPTY = 0.05
_LONGEST_VISIBILITY = 12 * 3600
_AWS_ERRORS = (BotoCoreError, ClientError)


@dataclass
class _Delivery:
    message: Message
    hidden_until: float
    """By the monotonic clock. After that the receipt may be stale, and SQS may accept a delete and ignore it."""


class SqsWorker(Worker):
    """Takes commands from one queue and sends results to another. Commands that fail for good go to `failed`."""

    def __init__(
        self,
        sqs: Any,
        *,
        commands: str,
        results: str,
        failed: str,
        step: str | None = None,
        concurrency: int = 8,
        attempts: int = 5,
        ttl: Duration = DEFAULT_TTL,
        shape: Shape | None = None,
        release_as: str | None = None,
        visibility: int = 60,
        wait: int = 10,
    ) -> None:
        """A command in hand stays hidden, `visibility` seconds at a time. `wait` is the long poll, in seconds."""
        if isinstance(sqs, SqsClient):
            raise TypeError("a worker reads and writes envelopes itself: give it the plain boto3 client")
        super().__init__("sqs", commands, results, failed, step)
        if concurrency < 1 or visibility < 1:
            raise InvalidRequestError("concurrency and visibility are at least 1")
        self._sqs, self._concurrency, self._attempts, self._shape = sqs, concurrency, attempts, shape
        self._lifetime, self._visibility, self._wait = parse_ttl(ttl), visibility, wait
        self._ttl = ttl_text(self._lifetime)
        self._consumer = None if release_as is None else check_consumer(release_as)
        # Its own, so that busy steps never delay a renewal.
        self._threads = ThreadPoolExecutor(2 * concurrency + 1, "coatcheck-sqs")

    async def serve(self, host: StepHost, stop: asyncio.Event) -> None:
        reply = await self._call(self._sqs.get_queue_attributes, self._results, AttributeNames=["MaximumMessageSize"])
        budget = min(int(reply["Attributes"]["MaximumMessageSize"]), DEFAULT_BUDGET)
        in_hand: set[asyncio.Task[None]] = set()
        async with asyncio.TaskGroup() as tasks:
            while not stop.is_set():
                in_hand = {task for task in in_hand if not task.done()}
                if len(in_hand) == self._concurrency:
                    await asyncio.wait(in_hand, return_when=asyncio.FIRST_COMPLETED)
                    continue
                for delivery in await self._receive(self._concurrency - len(in_hand), stop):
                    in_hand.add(tasks.create_task(self._take(host, delivery, budget, stop)))

    async def _receive(self, room: int, stop: asyncio.Event) -> list[_Delivery]:
        # The timeout starts at some moment of the long poll, so it is counted from the start and covers the poll too.
        asked_at, timeout = time.monotonic(), min(self._wait + self._visibility, _LONGEST_VISIBILITY)
        try:
            reply = await self._call(
                self._sqs.receive_message,
                self._commands,
                # One at a time, SQS itself keeps each FIFO group in order.
                MaxNumberOfMessages=1 if self._commands.endswith(".fifo") else min(room, MOST_ENTRIES),
                MessageAttributeNames=["All"],
                MessageSystemAttributeNames=["MessageGroupId"],
                VisibilityTimeout=timeout,
                WaitTimeSeconds=self._wait,
            )
        except _AWS_ERRORS as error:
            log.error("cannot receive from %s: %s", self._commands, error)
            await stopped_within(stop, PAUSE_AFTER_ERROR)
            return []
        if not (messages := list(reply.get("Messages", ()))):
            await stopped_within(stop, _PAUSE_WHEN_EMPTY)
        return [_Delivery(message, asked_at + timeout) for message in messages]

    async def _take(self, host: StepHost, delivery: _Delivery, budget: int, stop: asyncio.Event) -> None:
        """The results are in their queue before the command goes, so a crash can only repeat a step."""
        message, session = delivery.message, host.client._session
        command, held = _command_in(message["Body"])
        hiding = asyncio.create_task(self._keep_hidden(delivery))
        try:
            if held:  # it may go round a dead-letter queue again
                await host.in_thread(
                    lambda: run_blocking(message_holds.renew(session, held, self._consumer, self._lifetime))
                )
            if (status := await self._answer(host, message, command, budget, stop)) is None:
                return
            hiding.cancel()
            await self._call(self._sqs.delete_message, self._commands, ReceiptHandle=message["ReceiptHandle"])
            if held and (consumer := self._consumer) and status != "failed":
                if time.monotonic() < delivery.hidden_until:
                    await host.in_thread(lambda: run_blocking(message_holds.release(session, held, consumer)))
                else:
                    log.warning("command %s may be delivered again, so it stays held", message["MessageId"])
        except (*_AWS_ERRORS, CoatcheckError) as error:  # SQS delivers it again, and the others go on
            log.error("cannot finish command %s: %s", message["MessageId"], error)
        finally:
            hiding.cancel()

    async def _answer(
        self, host: StepHost, message: Message, command: bytes, budget: int, stop: asyncio.Event
    ) -> str | None:
        """Run the command and send its results. Gives their status, or None if `stop` came first."""
        attributes, hold = message.get("MessageAttributes", {}), target_hold("sqs", self._results)
        step = self._step or attributes.get("step", {}).get("StringValue")
        with host.client.context(ttl=self._ttl):
            if (result := await settle(host, command, step, self._attempts, stop, budget, hold)) is None:
                return None
        group, status = message.get("Attributes", {}).get("MessageGroupId"), result.outcome.status
        if status == "failed":
            await keep_failed(host, command, self._ttl, target_hold("sqs", self._failed))
            await self._send(self._failed, message["Body"], group, message["MessageId"], MessageAttributes=attributes)
        # On a standard queue a group is a tenant's fair share, which a key for each item would undo.
        shape = self._shape if self._results.endswith(".fifo") else None
        for index, envelope in enumerate(result.envelopes):
            await keep_result(host, envelope, self._ttl, hold)
            own_group = key_of(envelope, shape, group_id, group)
            # The status too, or a success on redelivery would be dropped as a duplicate of the failure.
            await self._send(self._results, envelope.to_json().decode(), own_group, message["MessageId"], status, index)
        return status

    async def _send(self, queue: str, body: str, group: str | None, *identity: object, **more: Any) -> None:
        """`identity` starts with the command's message id."""
        if queue.endswith(".fifo"):
            more["MessageDeduplicationId"] = ":".join(map(str, identity))
            group = group or str(identity[0])
        if group:
            more["MessageGroupId"] = group
        await self._call(self._sqs.send_message, queue, MessageBody=body, **more)

    async def _keep_hidden(self, delivery: _Delivery) -> None:
        """One renewal that fails or comes late leaves the receipt in doubt for good."""
        request = {"ReceiptHandle": delivery.message["ReceiptHandle"], "VisibilityTimeout": self._visibility}
        while True:
            await asyncio.sleep(self._visibility / 3)
            renewed_until = time.monotonic() + self._visibility
            delivery.hidden_until = min(delivery.hidden_until, renewed_until)  # a renewal can also shorten it
            try:
                await self._call(self._sqs.change_message_visibility, self._commands, **request)
            except _AWS_ERRORS as error:
                log.warning("command %s may be delivered twice: %s", delivery.message["MessageId"], error)
                delivery.hidden_until = -math.inf
            if time.monotonic() < delivery.hidden_until:
                delivery.hidden_until = renewed_until

    async def _call(self, method: Callable[..., Any], queue: str, **request: Any) -> Any:
        call = partial(method, QueueUrl=queue, **request)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)


def _command_in(body: str) -> tuple[bytes, Envelope | None]:
    """The command, out of any notification, and its envelope if that has a consumer's hold."""
    with suppress(CoatcheckError):  # the host says what is wrong with it
        if (ticket := ticket_in(body)) and isinstance(envelope := ticket.claim, Envelope):
            command = ticket.notification["Message"] if ticket.notification else body
            return command.encode(), envelope if envelope.payload.hold else None
    return body.encode(), None
