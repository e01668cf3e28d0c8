"""How a step's run ends, and whether another try could end otherwise."""

import logging
from dataclasses import dataclass
from typing import Any

from coatcheck import errors
from coatcheck.control import Control, Outcome
from coatcheck.envelope import Envelope
from coatcheck.payloads import JSON_TYPE, JsonPayload

log = logging.getLogger("coatcheck.steps")


class StepError(Exception):
    """Raise it in a step to fail with a code of your own. The caller sees `detail`."""

    def __init__(self, code: str, detail: str = "", *, retryable: bool = False) -> None:
        super().__init__(detail or code)
        self.outcome = Outcome(status="failed", code=code, retryable=retryable)


class Waiting(Exception):
    """Raise it in a step whose answer will come from elsewhere. `value` is the result's payload."""

    def __init__(self, value: Any = None) -> None:
        super().__init__("the step is waiting")
        self.value = value


@dataclass(frozen=True)
class StepResult:
    outcome: Outcome
    envelopes: list[Envelope]
    many: bool = False
    """Whether these are the results, perhaps none, of a step that has many."""
    replayed: bool = False
    outage: bool = False
    """The failure is the service's, so it counts against no message's attempts."""

    @property
    def envelope(self) -> Envelope:
        if self.many:
            raise TypeError("this step has many results: use .envelopes")
        return self.envelopes[0]

    def to_json(self) -> bytes:
        """An envelope, or for many results an array of them."""
        return b"[%b]" % b",".join(map(Envelope.to_json, self.envelopes)) if self.many else self.envelope.to_json()


def attributed(error: BaseException, command: Envelope) -> BaseException:
    """A missing tenant is the command's fault, and no outage."""
    if isinstance(error, errors.TenantRequiredError) and command.tenant is None:
        return StepError(error.code, "the host's key covers several tenants, and the command names none")
    return error


def failure(error: BaseException, control: Control, routing: dict[str, str]) -> StepResult:
    """Made without the service, which may be what failed."""
    outage = errors.is_outage(error)
    step = control.execution.step_id
    if isinstance(error, StepError):
        outcome, detail = error.outcome, str(error)
    elif isinstance(error, errors.CoatcheckError):
        outcome, detail = Outcome(status="failed", code=error.code, retryable=outage), str(error)
    else:
        # Its text may hold a secret, so only the log has it.
        outcome = Outcome(status="failed", code="step-error", retryable=True)
        detail = f"the step raised {type(error).__name__}; the host's log has the cause"
        log.error("step %r raised", step, exc_info=error)
    log.warning("step %r failed with %s: %.1000r", step, outcome.code, detail)
    printable = "".join(character if character.isprintable() else " " for character in detail[:1000])
    payload = JsonPayload.model_construct(kind="json", content_type=JSON_TYPE, data={"detail": printable})
    envelope = Envelope.assemble(control.model_copy(update={"outcome": outcome}), routing, payload)
    return StepResult(outcome, [envelope], outage=outage)
