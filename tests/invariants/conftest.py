import pytest

from coatcheck_app.blobs import sites
from coatcheck_app.catalog import payloads, queries
from coatcheck_app.service import recovery
from tests.app.conftest import new_catalog  # noqa: F401

pytest.register_assert_rewrite("tests.invariants.rig", "tests.invariants.machine", "tests.invariants.operations")

from tests.invariants.rig import Clock, Rig  # noqa: E402


@pytest.fixture
def clock(monkeypatch):
    """The catalog's clock stands still, so that a test can land on the very millisecond of an expiry."""
    clock = Clock()
    for module in (queries, payloads):
        monkeypatch.setattr(module, "checked_clock", lambda _: clock.now)
    return clock


@pytest.fixture
def rig(new_catalog, tmp_path, clock, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sites, "_PAUSES", (0, 0))
    monkeypatch.setattr(recovery, "_TIME_TO_COMMIT", 0)
    with Rig(tmp_path, new_catalog(), clock) as rig:
        yield rig
