import random

import pytest

from coatcheck.errors import UnavailableError
from tests.invariants.faults import FAULTS, failing
from tests.invariants.operations import OPERATIONS
from tests.invariants.rig import SOAK, TENANT, soaking
from tests.support.inspecting import HOUR, MINUTE


def answers(call):
    """The only failure allowed is the one that tells the caller to try again."""
    try:
        call()
    except UnavailableError:
        return False
    return True


def interrupt(rig, operation, step, fault):
    scene = operation(rig)
    rig.restart()  # with no spare keys, so that every run makes the same calls
    with failing(rig.service, step, fault) as calls:
        answered = answers(scene.call)
    if fault and fault.then == "crash":
        rig.restart(cleanly=False)
    rig.run_for(20 * MINUTE)  # past leases, and the wait after a failed delete
    rig.sweep(may_be_paused=scene.pauses and not answered)
    assert [rig.fate(content) for content in scene.kept] == ["held"] * len(scene.kept)
    if not answered:
        scene.call()
    rig.run_for(2 * HOUR)
    rig.sweep()
    assert scene.done()
    rig.assert_sound()
    rig.assert_drains()
    return calls


@soaking
@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_that_fails_at_any_step_loses_and_leaks_nothing(rig, operation, record_property):
    rig.service.keyring.key_id_of(TENANT)  # or else only the first run would have to make it
    steps = interrupt(rig, operation, None, None)
    cases = [(step, fault) for step in range(len(steps)) for fault in FAULTS]
    if SOAK == 1:  # every step on SQLite, each with one kind of fault, and a sample on the slower PostgreSQL
        chance = random.Random(operation.__name__)
        cases = [(step, chance.choice(FAULTS)) for step in range(len(steps))]
        cases = cases if rig.service.database.local else chance.sample(cases, 1)
    for step, fault in cases:
        print(f"step {step} of {steps}: {fault}")
        assert len(interrupt(rig, operation, step, fault)) > step
    record_property("faults", len(cases))
