"""Retries, for transports that have no caller to make them."""

import asyncio
from contextlib import suppress

from coatcheck.steps.host import StepHost
from coatcheck.steps.outcomes import StepResult

_LONGEST_WAIT = 30.0


async def settle(
    host: StepHost,
    command: bytes,
    step: str | None,
    attempts: int,
    stop: asyncio.Event,
    budget: int | None = None,
    hold: str | None = None,
) -> StepResult | None:
    """The final result, or None if `stop` came first. An outage is waited out, however long it is."""
    wait = 0.1
    while (result := await host.ahandle(command, step, budget=budget, hold=hold)).outcome.retryable:
        attempts -= not result.outage
        if attempts <= 0:
            break
        if await stopped_within(stop, wait):
            return None
        wait = min(3 * wait, _LONGEST_WAIT)
    return result


async def stopped_within(stop: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), seconds)
    return stop.is_set()
