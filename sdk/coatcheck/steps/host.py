"""The registry of steps, and the one way in for every transport."""

import asyncio
import contextvars
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar, Unpack, overload, runtime_checkable

from coatcheck.client.clients import Client
from coatcheck.client.transport import run_blocking
from coatcheck.control import NO_CONTROL, Control
from coatcheck.envelope import MAX_ENVELOPE_SIZE, Envelope, EnvelopeLike
from coatcheck.errors import CoatcheckError, ConfigurationError
from coatcheck.integrations.carrying import Carrier
from coatcheck.lineage import derive
from coatcheck.payloads import is_forwarded
from coatcheck.steps.functions import ResultOptions, Step
from coatcheck.steps.outcomes import StepError, StepResult, attributed, failure
from coatcheck.steps.running import Run
from coatcheck.units import Duration

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])


class StepTransport(Protocol):
    async def serve(self, host: "StepHost", stop: asyncio.Event) -> None:
        """Take commands until `stop` is set, and then finish those in hand."""


@runtime_checkable
class CheckedTransport(Protocol):
    def check(self, host: "StepHost", transports: Sequence[StepTransport]) -> None:
        """Raise, before any of the transports starts, if this one is set up to fail its commands."""


class StepHost:
    def __init__(self, client: Client | None = None, *, record_ttl: Duration | None = None, threads: int = 32) -> None:
        """It works for its client's tenants. `threads` is how many blocking steps can run at once."""
        if not isinstance(client, Client | None):
            raise TypeError("a step host takes a Client, for async steps too")
        self.client = client or Client()
        self._record_ttl = record_ttl
        self._steps: dict[str, Step] = {}
        # Not the loop's own pool, which async steps need for their work.
        self._threads = ThreadPoolExecutor(threads, "coatcheck-step")

    @overload
    def step(
        self,
        function: Function,
        /,
        *,
        name: str = ...,
        many: bool = ...,
        any_outcome: bool = ...,
        **options: Unpack[ResultOptions],
    ) -> Function: ...
    @overload
    def step(
        self, /, *, name: str = ..., many: bool = ..., any_outcome: bool = ..., **options: Unpack[ResultOptions]
    ) -> Callable[[Function], Function]: ...
    def step(
        self,
        function: Any = None,
        /,
        *,
        name: str = "",
        many: bool = False,
        any_outcome: bool = False,
        **options: Unpack[ResultOptions],
    ) -> Any:
        """Register a function, which stays as it is. A generator has many results, as has a list with `many`.

        With `any_outcome`, it also runs on a failed or waiting result.
        """
        if function is None:
            return partial(self.step, name=name, many=many, any_outcome=any_outcome, **options)
        if not (name := name or getattr(function, "__name__", "")):
            raise TypeError("a step is a function with a name; to choose one, write step(name=...)")
        if name in self._steps:
            raise ValueError(f"there is already a step named {name!r}")
        self._steps[name] = Step(function, name, many, any_outcome, options)
        return function

    def handle(self, command: EnvelopeLike, step: str | None = None, *, budget: int | None = None) -> StepResult:
        """Run `step`, or else the one that the command names, or the only one. A failure is a result too."""
        match self._prepare(self._unforwarded(_parsed(command)), step, budget, None):
            case StepResult() as refusal:
                return refusal
            case run, is_async:
                return asyncio.run(run.result(self.in_thread)) if is_async else _in_place(run)

    async def ahandle(
        self, command: EnvelopeLike, step: str | None = None, *, budget: int | None = None, hold: str | None = None
    ) -> StepResult:
        """`handle`, for asyncio. An async step runs on this loop, and any other in a thread.

        `hold` keeps the results of a step that has no `hold` or `consumers` of its own.
        """
        parsed = _parsed(command)
        if isinstance(parsed, Envelope) and is_forwarded(parsed.payload):
            parsed = await self.in_thread(partial(self._unforwarded, parsed))
        match self._prepare(parsed, step, budget, hold):
            case StepResult() as refusal:
                return refusal
            case run, is_async:
                return await (run.result(self.in_thread) if is_async else self.in_thread(partial(_in_place, run)))

    def serve(self, *transports: StepTransport) -> None:
        """Until SIGTERM or SIGINT, after which commands in hand finish."""

        async def until_signalled() -> None:
            stop = asyncio.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                with suppress(NotImplementedError):  # Windows
                    asyncio.get_running_loop().add_signal_handler(number, stop.set)
            await self.aserve(*transports, stop=stop)

        asyncio.run(until_signalled())

    async def aserve(self, *transports: StepTransport, stop: asyncio.Event) -> None:
        """Until `stop` is set. A transport that fails sets it, and its error is raised."""
        if not transports:
            raise ConfigurationError("name a transport to serve on")
        for transport in transports:
            if isinstance(transport, CheckedTransport):
                transport.check(self, transports)

        async def serve_one(transport: StepTransport) -> None:
            try:
                await transport.serve(self, stop)
            finally:
                stop.set()

        for ending in await asyncio.gather(*map(serve_one, transports), return_exceptions=True):
            if ending is not None:
                raise ending

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, contextvars.copy_context().run, work)

    def _unforwarded(self, command: Envelope | StepResult) -> Envelope | StepResult:
        """The command itself, if an integration sent it inside an envelope of its own."""
        while isinstance(command, Envelope) and is_forwarded(command.payload):
            try:
                carrier = Carrier(self.client, Client, MAX_ENVELOPE_SIZE)
                inner = Envelope.parse(run_blocking(carrier.open(command)))
            except CoatcheckError as error:
                return failure(attributed(error, command), derive(command.control), command.routing)
            if command.tenant and not inner.tenant:
                inner = Envelope.assemble(inner.control.for_tenant(command.tenant), inner.routing, inner.payload)
            command = inner
        return command

    def _prepare(
        self, command: Envelope | StepResult, name: str | None, budget: int | None, hold: str | None
    ) -> tuple[Run, bool] | StepResult:
        if isinstance(command, StepResult):
            return command
        try:
            step = self._step_for(command.control, name)
        except StepError as error:
            return failure(error, derive(command.control), command.routing)
        options = step.options.copy()
        if budget is not None:
            options["budget"] = min(budget, options.get("budget", budget))
        if hold is not None and "consumers" not in options:
            options.setdefault("hold", hold)
        return Run(self.client, step, command, options, self._record_ttl), step.is_async

    def _step_for(self, control: Control, name: str | None) -> Step:
        # In a result, `step_id` is the step that made it, and not the one to run.
        maker = control.execution.step_id if control.outcome.status else None
        if not (name or maker):
            name = control.execution.step_id
        if not name and len(self._steps) == 1 and maker not in self._steps:
            (name,) = self._steps
        if name in self._steps:
            return self._steps[name]
        if name:
            cause = f"there is no step {name!r:.100}"
        elif maker:
            cause = f"the command is a result of {maker!r:.100}, so name the next step, as with a worker's step="
        else:
            cause = "the command names no step"
        raise StepError("unknown-step", f"{cause}; this host has {', '.join(self._steps)}")


def _parsed(command: EnvelopeLike) -> Envelope | StepResult:
    try:
        return Envelope.parse(command)
    except CoatcheckError as error:
        return failure(error, NO_CONTROL, {})


def _in_place(run: Run) -> StepResult:
    async def here(work: Callable[[], T]) -> T:
        return work()

    return run_blocking(run.result(here))
