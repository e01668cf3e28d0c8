import os
import time
from datetime import UTC, datetime, timedelta

import pytest

from coatcheck.errors import DeniedError, GoneError, InvalidRequestError, StorageFullError
from coatcheck.units import MIB
from coatcheck_app.catalog import identity, sweep_clocks
from tests.invariants.test_full_disk import OnSimulatedDisk
from tests.recovery.rig import assert_all_read, check_in, let_it_sweep, metric
from tests.scale.rig import eventually, refusal, report
from tests.support.inspecting import DAY, GRACE, HOUR, MINUTE, fate, minutes_until, run_for, sweep


@pytest.mark.parametrize(("held_for", "window"), [(HOUR, HOUR), (30 * DAY, 3 * DAY)])
def test_bytes_stay_as_long_again_as_they_were_held_up_to_three_days(service, cc, held_for, window):
    envelope = cc.put(b"content", ttl=held_for)
    service.advance(held_for + 1)
    sweep(service)
    with pytest.raises(GoneError) as gone:
        cc.get(envelope)
    until = datetime.fromisoformat(gone.value.facts["undelete_until"])
    assert minutes_until(service, until) == pytest.approx(window / MINUTE, abs=1)

    run_for(service, window - 2 * MINUTE)
    assert cc.details(envelope).tombstone.undelete_until is not None
    run_for(service, 4 * MINUTE)
    assert cc.details(envelope).tombstone.undelete_until is None
    with pytest.raises(GoneError):
        cc.undelete(envelope)


def test_a_wrapped_message_comes_back_whole_with_the_holds_that_it_had(service, cc):
    value = {"scan": os.urandom(5000), "text": os.urandom(5000).hex()}
    message = cc.wrap(value, budget=2000, hold="run/7")
    service.advance(DAY)
    cc.release(message, "run/7")
    run_for(service, 2 * GRACE)
    with pytest.raises(GoneError):
        cc.hold(message, "another")

    assert [cc.undelete(message).undeleted for _ in range(2)] == [2, 0]
    run_for(service, 400 * DAY)
    assert cc.unwrap(message).value() == value
    assert [(hold.name, hold.expires_at) for hold in cc.list_holds().items] == [("run/7", None)] * 2


def test_since_leaves_what_ended_earlier_and_other_tenants(service, cc, tenant):
    other = service.client(tenant=f"{tenant}-other")
    earlier, later, foreign = cc.put(b"earlier", ttl="10h"), cc.put(b"later", ttl="13h"), other.put(b"x", ttl="13h")
    run_for(service, 14 * HOUR)
    assert cc.undelete(since=timedelta(hours=2), ttl="1h").undeleted == 1
    assert [fate(cc, earlier), fate(cc, later), fate(other, foreign)] == ["expired", "held", "expired"]
    assert cc.undelete(earlier.payload.digest).undeleted == 1
    service.advance(2 * HOUR)
    assert [fate(cc, earlier), fate(cc, later)] == ["held", "expired"]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"prefix": ""},
        {"since": "yesterday"},
        {"since": 1_799_000_000},
        {"since": datetime(2027, 1, 5)},  # noqa: DTZ001
        {"since": datetime(2999, 1, 1, tzinfo=UTC)},
        {"payload": "sha256:" + "0" * 64, "prefix": "run"},
        {"prefix": "run", "ttl": "never"},
    ],
)
def test_an_unclear_undelete_is_refused(cc, arguments):
    with pytest.raises(InvalidRequestError):
        cc.undelete(**arguments)


def test_an_erasure_cannot_be_undone_and_reaches_into_the_window(service, cc, tenant):
    envelope = cc.put(b"content", ttl="1h")
    run_for(service, HOUR + MINUTE)
    with pytest.raises(DeniedError):
        service.client(key=cc.create_key(tenants=[tenant], scopes=["read"]).key).undelete(envelope)
    assert cc.erase_tenant(tenant).erased == 1
    assert "erased" in refusal(service, "undelete", envelope.payload.digest, "--tenant", tenant)
    assert "matches 'mistyped'" in refusal(service, "undelete", "--prefix", "mistyped", "--tenant", tenant)


def test_the_window_counts_towards_no_quota_and_is_shown_apart(embedded):
    service = embedded.serve(default_quota=1000)
    cc = service.client()
    ended = cc.put(bytes(900), ttl="1h")
    service.advance(2 * HOUR)
    eventually(lambda: metric(service, "coatcheck_undelete_window_bytes") == 900)
    cc.put(bytes(800))
    stats = report(service, "stats")
    assert (stats["bytes"], stats["undelete_window"]["bytes"]) == (800, 900)
    cc.undelete(ended)
    assert (cc.usage().bytes, cc.stats().undelete_window.bytes) == (1700, 0)


def test_more_sweepers_do_not_make_the_window_pass_faster(embedded):
    began, service = time.monotonic(), embedded.serve(workers=4)
    let_it_sweep(service, 120)
    with service.catalog() as database:
        (store,) = database.read(identity.known_stores)
        counted = database.read(lambda session: sweep_clocks.read(session, store.id)) / 1000
    assert 0 < counted <= time.monotonic() - began


@pytest.mark.parametrize("kind", ["disk", "redis"])
def test_a_full_store_gives_up_its_oldest_ended_payloads_and_no_held_one(serve, own_redis, cleanup, tmp_path, kind):
    if kind == "disk":
        service = cleanup.enter_context(OnSimulatedDisk(tmp_path, sweep_interval=0.1))
    else:
        service = serve(store=own_redis("--maxmemory", "16mb").url, sweep_interval=0.1)
    cc, held, ended = service.client(), check_in(service), []

    def fill(into, **holding):
        for _ in range(20):
            into.append((cc.put(content := os.urandom(MIB), **holding), content))

    with pytest.raises(StorageFullError):
        fill(ended, ttl="1h")
    service.advance(2 * HOUR)
    eventually(lambda: cc.stats().undelete_window.payloads == len(ended))

    held += check_in(service)
    kept = [cc.details(envelope).tombstone.undelete_until is not None for envelope, _ in ended]
    assert (kept[0], kept[-1]) == (False, True)
    with pytest.raises(StorageFullError):
        fill(held)
    assert cc.stats().undelete_window.payloads == 0
    assert_all_read(service, held)
