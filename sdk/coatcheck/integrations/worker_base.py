"""What the step host's broker workers share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from coatcheck.control import Control
from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, ConfigurationError, InvalidRequestError, TenantRequiredError, is_outage
from coatcheck.lineage import Shape
from coatcheck.steps.host import StepHost, StepTransport
from coatcheck.steps.outcomes import attributed
from coatcheck.units import parse_ttl

T = TypeVar("T")
PAUSE_AFTER_ERROR = 5


class Worker:
    """Takes commands from one queue or topic and sends results to another. Those that fail for good go to `failed`."""

    def __init__(self, broker: object, commands: str, results: str, failed: str, step: str | None) -> None:
        if commands in (results, failed):
            raise InvalidRequestError("the worker would read its own output: commands must not be results or failed")
        self._broker, self._commands, self._results, self._failed = broker, commands, results, failed
        self._step = step

    def check(self, host: StepHost, transports: Sequence[StepTransport]) -> None:
        steps = ", ".join(host._steps)
        if self._step and self._step not in host._steps:
            raise ConfigurationError(f"there is no step {self._step!r} for {self._commands}; this host has {steps}")
        outputs = [(each._broker, each._results) for each in transports if isinstance(each, Worker)]
        if not self._step and (self._broker, self._commands) in outputs:
            raise ConfigurationError(
                f"{self._commands} gets another worker's results, which name no next step: pass step=, one of {steps}"
            )


def key_of(result: Envelope, shape: Shape | None, make_key: Callable[[Control, Shape], T], commands_key: T) -> T:
    """The result's broker key. With no shape, or no ids to make one from, it follows its command."""
    with suppress(InvalidRequestError):
        if shape is not None:
            return make_key(result.control, shape)
    return commands_key


async def keep_result(host: StepHost, result: Envelope, ttl: str | None, hold: str) -> None:
    """A step's own `ttl` and `hold` replace the context's, but the broker keeps the result just as long."""
    step = host._steps.get(result.control.execution.step_id or "")
    if step is None:
        return
    shortened = ttl is not None and "ttl" in step.options and parse_ttl(step.options["ttl"]) < parse_ttl(ttl)
    if shortened or "hold" in step.options:
        await host.in_thread(lambda: host.client.hold(result, hold, ttl=ttl))


async def keep_failed(host: StepHost, command: bytes, ttl: str | None, hold: str) -> None:
    """A failed command starts a new wait, so what it refers to is held anew, if it is still there."""
    try:
        await host.in_thread(lambda: host.client.hold(command, hold, ttl=ttl))
    except CoatcheckError as error:
        if is_hosts_outage(error, command):
            raise


def is_hosts_outage(error: CoatcheckError, command: bytes) -> bool:
    """Whether another try could end otherwise. If not, waiting would let one command stop all that are behind it."""
    try:
        return is_outage(attributed(error, Envelope.parse(command)))
    except CoatcheckError:
        return is_outage(error) and not isinstance(error, TenantRequiredError)
