from urllib.parse import quote

import pytest

from coatcheck import GoneError, UnknownPayloadError
from coatcheck.errors import DeniedError, LockedError
from coatcheck.names import digest_of
from coatcheck_app.catalog.queries import BATCH
from tests.support.inspecting import DAY, GRACE, HOUR, MINUTE, blob_file, fate, minutes_until, run_for, sweep
from tests.support.raw_http import problem


def names(page):
    return [hold.name for hold in page.items]


def test_the_ttl_hold_only_grows(service, cc):
    envelope = cc.put(b"x", ttl="2h")
    cc.put(b"x", ttl="1m")
    assert minutes_until(service, cc.hold(envelope, ttl="1m").expires_at) == 120
    assert minutes_until(service, cc.hold(envelope, ttl="3h").expires_at) == 180
    service.advance(3 * HOUR - MINUTE)
    assert fate(cc, envelope) == "held"
    service.advance(MINUTE)
    assert fate(cc, envelope) == "expired"


def test_an_expired_payload_is_gone_swept_or_not_and_forgotten_after_90_days(service, cc, http):
    envelope = cc.put(b"x", ttl="1m")
    blob, ends_at = blob_file(service, envelope), cc.details(envelope).expires_at
    service.advance(MINUTE)
    assert (fate(cc, envelope), blob.exists()) == ("expired", True)
    run_for(service, 89 * DAY)
    assert problem(http("POST", "/v1/hold", envelope.to_json())) == (410, "gone")
    assert (fate(cc, envelope), blob.exists(), cc.usage().bytes) == ("expired", False, 0)
    assert cc.details(envelope).tombstone.gone_at == ends_at
    run_for(service, 8 * DAY)  # a day, and up to two undelete windows
    assert fate(cc, envelope) == "unknown"


@pytest.mark.parametrize("swept", [False, True])
def test_bytes_that_went_are_checked_in_afresh_without_their_old_holds(service, cc, swept):
    envelope = cc.put(b"x", hold="old", ttl="never")
    cc.release(envelope, "old")
    service.advance(GRACE)
    if swept:
        run_for(service, 7 * DAY)
    cc.put(b"x", ttl="1h")
    sweep(service)
    details = cc.details(envelope)
    assert (cc.get(envelope), details.holds, details.tombstone, cc.usage().payloads) == (b"x", [], None, 1)
    assert [minutes_until(service, each) for each in (details.created_at, details.expires_at)] == [
        0 if swept else -15,
        60,
    ]


def test_a_named_hold_outlasts_the_ttl_and_its_release_has_a_grace_period(service, cc):
    envelope = cc.put(b"x", ttl="60s")
    assert cc.hold(envelope, "run/1", ttl="never").expires_at is None
    service.advance(400 * DAY)
    sweep(service)
    assert cc.release(envelope, "run/1").released == 1
    service.advance(GRACE - MINUTE)
    cc.release(envelope, "run/1")  # a retry does not start the period again
    assert fate(cc, envelope) == "held"
    service.advance(MINUTE)
    assert (fate(cc, envelope), cc.details(envelope).tombstone.last_hold) == ("released", "run/1")


def test_releasing_a_named_hold_leaves_the_ttl_hold_and_other_names(service, cc):
    with_ttl, with_name = cc.put(b"1", hold="a"), cc.put(b"2", hold=["a", "b"])
    cc.put(b"1", ttl="1d")
    assert cc.release_holds(name="a").released == 2
    service.advance(HOUR)
    sweep(service)
    assert (fate(cc, with_ttl), fate(cc, with_name)) == ("held", "held")


def test_a_release_never_lengthens_a_hold(service, cc):
    cc.release(envelope := cc.put(b"x", hold="a", ttl="1m"), "a")
    service.advance(MINUTE)
    assert fate(cc, envelope) == "expired"


@pytest.mark.parametrize(
    "place",
    [
        lambda cc, envelope: cc.hold(envelope, "a", ttl="1m"),
        lambda cc, envelope: cc.put(b"x", hold="a", ttl="1m"),
        lambda cc, envelope: cc.renew_holds(name="a", ttl="1m"),
    ],
    ids=["hold", "check-in", "renewal"],
)
def test_placing_a_hold_cancels_its_release_and_never_shortens_it(service, cc, place):
    cc.release(envelope := cc.put(b"x", hold="a", ttl="1d"), "a")
    place(cc, envelope)
    (hold,) = cc.details(envelope).holds
    assert (hold.released_at, minutes_until(service, hold.expires_at)) == (None, 1440)
    assert cc.details(envelope).expires_at == hold.expires_at


def test_a_hold_that_has_ended_starts_afresh_when_placed(service, cc):
    envelope = cc.put(b"x", hold="a", ttl="1m", locked=True)
    cc.hold(envelope, ttl="1d")
    service.advance(MINUTE)
    cc.hold(envelope, "a", ttl="1h")
    (hold,) = cc.details(envelope).holds
    assert (hold.locked_until, minutes_until(service, hold.expires_at)) == (None, 60)


def test_a_prefix_matches_whole_segments_only(service, cc):
    matching, others = ["run-4", "run-4/a", "run-4/a/é"], ["run-4 ", "run-4.1", "run-40", "run-42/a", "Run-4/a", "r%"]
    envelopes = {name: cc.put(name, hold=name, ttl="1h") for name in matching + others}
    assert names(cc.list_holds(prefix="run-4/")) == matching
    assert cc.renew_holds(prefix="run-4", ttl="1d").renewed == 3
    assert (cc.release_holds(prefix="run_4").released, cc.release_holds(prefix="run-4").released) == (0, 3)
    service.advance(GRACE)
    assert [name for name, envelope in envelopes.items() if fate(cc, envelope) == "held"] == others


def test_renewing_and_releasing_reach_past_one_batch(cc):
    for number in range(3):
        cc.put(bytes(number), hold=[f"run/{each}" for each in range(100)])
    assert cc.renew_holds(prefix="run", ttl="never").renewed == 300 > BATCH
    assert cc.release_holds(prefix="run").released == 300


@pytest.mark.parametrize("query", [{}, {"prefix": ""}, {"prefix": "/"}, {"name": ""}, {"name": "a", "prefix": "a"}])
def test_a_release_that_could_match_everything_is_refused(http, query):
    assert problem(http("POST", "/v1/holds/release", **query)) == (400, "invalid-request")


def test_a_hold_is_placed_and_released_by_its_path(cc, http):
    name = "run 1/é?#%/details"
    path = f"/v1/payloads/{cc.put(b'x').payload.digest}/holds/{quote(name)}"
    assert http("PUT", path, ttl="never").json() == {"payloads": 1, "expires_at": None}
    assert names(cc.list_holds()) == [name]
    assert http("DELETE", path).json() == {"released": 1, "locked": 0}
    assert problem(http("PUT", f"{path}%E9")) == (400, "invalid-request")
    assert problem(http("PUT", f"/v1/payloads/{digest_of(b'unknown')}/holds/a")) == (404, "unknown-payload")


def test_an_envelope_is_held_whole_or_not_at_all(cc):
    kept, lost = sorted([cc.put(b"1"), cc.put(b"2")], key=lambda envelope: envelope.payload.digest)
    message = cc.wrap({"kept": kept, "lost": lost})
    cc.erase(lost)
    with pytest.raises(GoneError):
        cc.hold(message, "a")
    assert names(cc.list_holds()) == []


def test_a_payload_stays_until_every_consumer_of_every_message_has_released_it(service, cc, http):
    first = cc.put(b"x", consumers=["ocr", "index"], control={"item": {"id": "1"}})
    second = http("POST", "/v1/payloads", b"x", {"Coatcheck-Control": '{"item": {"id": "2"}}'}, consumer="ocr").data
    for envelope, consumer in [(first, "ocr"), (first, "index"), (second, "ocr")]:
        assert fate(cc, first) == "held"
        assert cc.release(envelope, consumer=consumer).released == 1
        service.advance(GRACE)
    assert fate(cc, first) == "released"


def test_a_locked_hold_withstands_release_and_erasure_until_it_expires(service, cc, tenant):
    locked, free = cc.put(b"locked", hold="law/1", ttl="1d", locked=True), cc.put(b"free", hold="law/2")
    cc.hold(locked, "law/1", ttl="2d")  # longer, but the lock stays as it was
    for attempt in (lambda: cc.release(locked, "law/1"), lambda: cc.erase(locked)):
        with pytest.raises(LockedError):
            attempt()
    assert cc.release_holds(prefix="law").model_dump() == {"released": 1, "locked": 1}
    assert cc.erase_tenant(tenant).model_dump() == {"erased": 1, "locked": 1, "pending": 0}
    service.advance(DAY)
    assert (fate(cc, locked), fate(cc, free)) == ("held", "erased")
    assert cc.release(locked, "law/1").released == 1


def test_locking_needs_the_admin_scope(service, cc, tenant):
    writer = service.client(key=cc.create_key(tenants=tenant, scopes=["write"]).key)
    envelope = writer.put(b"x")
    with pytest.raises(DeniedError):
        writer.put(b"x", hold="a", ttl="1d", locked=True)
    with pytest.raises(DeniedError):
        writer.hold(envelope, "a", ttl="1d", locked=True)


def test_erasing_deletes_the_bytes_and_holds_at_once(service, cc):
    envelope = cc.put(b"x", hold="a", ttl="never")
    cc.hold(envelope, ttl="90d")
    blob = blob_file(service, envelope)
    assert [cc.erase(envelope).erased, cc.erase(envelope).erased] == [1, 0]
    assert (fate(cc, envelope), blob.exists(), names(cc.list_holds()), cc.usage().bytes) == ("erased", False, [], 0)
    cc.put(b"x", ttl="1h")
    assert minutes_until(service, cc.details(envelope).expires_at) == 60
    with pytest.raises(UnknownPayloadError):
        cc.erase(digest_of(b"unknown"))


def test_a_named_hold_with_no_ttl_has_no_end_and_a_consumers_has(service, cc, http):
    control = {"pipeline": {"id": "p"}, "execution": {"id": "e"}, "item": {"id": "i"}}
    named = cc.put(b"named", hold="runs/7")
    both = cc.put(b"both", hold="runs/8", control=control, consumers=["index"])
    consumed = [cc.put(b"put", control=control, consumers=["index"])]
    consumed += [cc.wrap(b"wrapped" * 999, budget=1000, control=control, consumers=["index"])]
    service.advance(40 * DAY)
    assert [fate(cc, envelope) for envelope in (named, both, *consumed)] == ["held", "held", "expired", "expired"]
    assert [hold.name for hold in cc.list_holds().items] == ["runs/7", "runs/8"]
    cc.put(b"new", hold="runs/9")
    assert [(each.prefix, each.age, each.holds) for each in cc.stats().endless_holds] == [
        ("runs", "year", 2),
        ("runs", "day", 1),
    ]


def test_a_setting_gives_named_holds_an_end(serve):
    service = serve(default_hold_ttl="2d")
    envelope = service.client().put(b"named", hold="runs/7")
    assert minutes_until(service, service.client().details(envelope).expires_at) == 2 * 24 * 60


def test_erasing_a_wrapped_message_takes_all_of_its_payloads(cc):
    message = cc.wrap({"scan": b"s" * 5000, "text": "t" * 5000}, budget=2000)
    assert (cc.usage().payloads, cc.erase(message).erased, cc.usage().payloads) == (2, 2, 0)
