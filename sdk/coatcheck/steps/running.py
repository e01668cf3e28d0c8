"""One command through one step: replay or run, wrap the results, record them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol, TypeVar

from pydantic import ValidationError

from coatcheck.client.claims import Claim
from coatcheck.client.clients import Client
from coatcheck.client.downloads import resolver_for
from coatcheck.client.parcels import BaseParcel, Parcel
from coatcheck.client.transport import run_blocking
from coatcheck.control import Outcome
from coatcheck.envelope import Envelope
from coatcheck.errors import (
    CoatcheckError,
    GoneError,
    InvalidEnvelopeError,
    TooLargeError,
    UnknownPayloadError,
)
from coatcheck.lineage import derive
from coatcheck.payloads import RefPayload
from coatcheck.routing import Route, route_of
from coatcheck.steps.functions import MAX_RESULTS, ResultOptions, Step
from coatcheck.steps.outcomes import StepError, StepResult, Waiting, attributed, failure
from coatcheck.steps.replay import Replay
from coatcheck.strict import explain
from coatcheck.units import Duration

T = TypeVar("T")
_COMPLETED = Outcome.model_construct(status="completed")
_WAITING = Outcome.model_construct(status="waiting")


class Offload(Protocol):
    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]:
        """Run blocking work: in a thread, or in place if there is no loop to stall."""


class Run:
    def __init__(
        self, client: Client, step: Step, command: Envelope, options: ResultOptions, record_ttl: Duration | None
    ) -> None:
        self._client, self._step, self._command = client, step, command
        self._options, self._record_ttl = options, record_ttl

    async def result(self, offload: Offload) -> StepResult:
        try:
            tenant = await offload(self._admitted_tenant)
            with self._client.context(tenant=tenant):
                try:
                    return await self._replayed_or_run(Route(tenant, dict(self._command.routing)), offload)
                except Waiting as waiting:
                    envelope = await offload(partial(self._wrap, waiting.value, None, _WAITING))
                    return StepResult(_WAITING, [envelope])
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task() if self._step.is_async else None
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # the caller's doing, where any other is the step's
            control = derive(self._command.control, self._step.name)
            return failure(attributed(error, self._command), control, self._command.routing)

    async def _replayed_or_run(self, route: Route, offload: Offload) -> StepResult:
        step, control = self._step, self._command.control
        if control.outcome.status in ("failed", "waiting") and not step.any_outcome:
            advice = "a step that handles those has any_outcome=True"
            raise StepError("invalid-input", f"the input is a {control.outcome.status} result, not a value; {advice}")
        replay = Replay(self._client, step, self._command, self._record_ttl) if control.replay.policy else None
        if replay and (replayed := await offload(partial(self._replayed, replay))):
            return replayed
        if control.execution.deadline and control.execution.deadline <= datetime.now(UTC):
            raise StepError("deadline-exceeded", f"the deadline was {control.execution.deadline.isoformat()}")
        envelopes: list[Envelope] = []
        async for value in step.results(await offload(self._input), route, control):
            if len(envelopes) == MAX_RESULTS:
                raise TooLargeError(f"a step has at most {MAX_RESULTS:,} results")
            envelopes.append(await offload(partial(self._wrap, value, len(envelopes) if step.many else None)))
        if replay and (winners := await offload(partial(replay.record, envelopes))) is not None:
            won = await offload(partial(self._rewrapped, winners))
            await offload(partial(self._release, envelopes, won.envelopes))
            return won
        return StepResult(_COMPLETED, envelopes, step.many)

    def _admitted_tenant(self) -> str | None:
        session = self._client._session
        if self._step.sees_route:
            return run_blocking(route_of(session, self._command)).tenant
        return run_blocking(session.admit(self._command)) or session.stated_tenant

    def _replayed(self, replay: Replay) -> StepResult | None:
        try:
            if (values := replay.recorded()) is not None:
                return self._rewrapped(values)
        except (GoneError, UnknownPayloadError):  # erased since: a cache can do without, and a durable record cannot
            if replay.durable:
                raise
        replay.allow_a_run()
        return None

    def _rewrapped(self, values: list[Any]) -> StepResult:
        """Recorded values under this run's control fields and holds. No bytes move."""
        many = self._step.many
        envelopes = [self._wrap(value, index if many else None, recorded=True) for index, value in enumerate(values)]
        return StepResult(_COMPLETED, envelopes, many, replayed=True)

    def _release(self, lost: list[Envelope], won: list[Envelope]) -> None:
        """End the consumers' holds on what only the loser of a race made, which no consumer will hear of."""
        if not (consumers := self._options.get("consumers")):
            return
        with suppress(CoatcheckError):  # the result stands, and their TTL still ends them
            kept = {reference.digest for envelope in won for reference in self._references(envelope)}
            for envelope in lost:
                for reference in self._references(envelope):
                    if reference.digest in kept:
                        continue
                    # As plain bytes, so that the release stops short of what it encloses.
                    alone = reference.model_copy(
                        update={"encoding": "bytes", "fields": None, "hold": envelope.payload.hold}
                    )
                    for consumer in [consumers] if isinstance(consumers, str) else consumers:
                        self._client.release(Envelope.assemble(envelope.control, {}, alone), consumer=consumer)

    def _references(self, envelope: Envelope) -> list[RefPayload]:
        return run_blocking(resolver_for(self._client._session, envelope).references(envelope.payload))

    def _input(self) -> Any:
        parcel = self._client.unwrap(self._command)
        try:
            return parcel if self._step.input_type is Parcel else parcel.value(self._step.input_type)
        except InvalidEnvelopeError as error:
            raise StepError("invalid-input", str(error)) from error
        except (CoatcheckError, MemoryError):
            raise
        except ValidationError as error:
            raise StepError("invalid-input", explain(error, "input")) from None
        except Exception as error:  # from the type's own validators
            raise StepError("invalid-input", f"the input cannot be decoded: {type(error).__name__}") from error

    def _wrap(self, value: Any, index: int | None, outcome: Outcome = _COMPLETED, recorded: bool = False) -> Envelope:
        if isinstance(value, BaseParcel):  # only its value, as in a replay: the routing is the command's
            value = Claim(value.envelope)
        options = self._options.copy()
        if recorded or outcome is _WAITING:  # the fields that these name are gone already, or were never there
            options.pop("offload", None)
            options.pop("keep_inline", None)
        control = derive(self._command.control, self._step.name, index).model_copy(update={"outcome": outcome})
        return self._client.wrap(value, control=control, routing=self._command.routing, **options)
