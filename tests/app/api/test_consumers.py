import pytest

from tests.support.inspecting import DAY, GRACE, HOUR, fate, minutes_until, run_for
from tests.support.raw_http import problem


def send(cc, item, pipeline="orders", consumers=("index", "archive"), content=None, **holding):
    control = {"pipeline": {"id": pipeline}, "item": {"id": item}}
    return cc.put(content or f"{pipeline} {item}", control=control, consumers=consumers, **holding)


def names(cc, **selection):
    return [hold.name for hold in cc.list_holds(**selection).items]


def expiring(cc):
    return [(each.consumer, each.holds) for each in cc.stats().expiring_consumers]


def test_holds_are_listed_by_consumer_alone_or_under_a_prefix(cc, http):
    send(cc, "1", hold="kafka/index")
    queued = {"hold": "sqs/jobs/7/index", "message_hold": "sqs/jobs/7"}
    assert http("POST", "/v1/payloads", b"x", **queued).status == 201
    cc.hold(send(cc, "2", "billing"), "billing/-/-/2/index")  # placed again by its name, it stays the consumer's
    assert names(cc, consumer="index") == ["billing/-/-/2/index", "orders/-/-/1/index", "sqs/jobs/7/index"]
    assert names(cc, consumer="index", prefix="sqs/jobs") == ["sqs/jobs/7/index"]
    first = http("GET", "/v1/holds", consumer="archive", limit=1).json()
    assert first["items"][0]["consumer"] == "archive"
    assert names(cc, consumer="archive", cursor=first["cursor"]) == ["orders/-/-/1/archive"]


def test_renewing_by_consumer_keeps_what_it_has_not_released_and_nothing_else(service, cc):
    waiting, expired = send(cc, "waiting", ttl="2d"), send(cc, "expired", ttl="1h")
    done, elsewhere = send(cc, "done", ttl="2d"), send(cc, "1", "billing", ttl="2d")
    service.advance(HOUR)
    cc.release(done, consumer="index")
    assert cc.renew_holds(consumer="index", prefix="orders", ttl="10d").renewed == 2
    service.advance(2 * DAY)
    assert [fate(cc, each) for each in (waiting, expired, done, elsewhere)] == ["held", "held", "expired", "expired"]
    assert names(cc) == ["orders/-/-/expired/index", "orders/-/-/waiting/index"]
    assert cc.renew_holds(consumer="index", ttl="10d").renewed == 3


def test_a_consumer_is_released_only_under_a_name_or_prefix(cc, http):
    send(cc, "1")
    assert problem(http("POST", "/v1/holds/release", consumer="index")) == (400, "invalid-request")
    assert problem(http("POST", "/v1/holds/renew", ttl="1d")) == (400, "invalid-request")
    assert cc.release_holds(prefix="orders", consumer="index").released == 1
    assert [hold.consumer for hold in cc.list_holds().items if hold.released_at is None] == ["archive"]


def test_stats_names_the_consumers_whose_holds_will_soon_end_unreleased(service, cc, tenant):
    late = [send(cc, item, ttl="45d", hold="kafka/orders") for item in "123"]
    send(cc, "locked", consumers=["court"], ttl="45d", locked=True)
    with cc.context(tenant=f"{tenant}-other"):
        send(cc, "1", consumers=["foreign"], ttl="45d")
    service.advance(39 * DAY)
    assert expiring(cc) == []
    service.advance(2 * DAY)
    send(cc, "brief", consumers=["preview"], ttl="2d")
    cc.release(late[0], consumer="index")
    assert expiring(cc) == [("archive", 3), ("index", 2)]
    assert minutes_until(service, cc.stats().expiring_consumers[0].expires_at) == 4 * 24 * 60
    cc.renew_holds(consumer="archive", ttl="45d")
    assert expiring(cc) == [("index", 2)]
    service.advance(4 * DAY)
    assert expiring(cc) == []


@pytest.mark.parametrize(
    ("mistake", "warning"),
    [
        (
            lambda cc, sent: cc.release(sent, consumer="indx"),
            "no consumer 'indx'; its consumers are 'archive', 'index'",
        ),
        (
            lambda cc, sent: cc.release(sent, consumer="mail"),
            "no consumer 'mail'; its consumers are 'archive', 'index'",
        ),
        (lambda cc, sent: cc.release(cc.put(b"plain"), consumer="index"), "it was sent without consumers"),
        (lambda cc, sent: cc.release(cc.put(b"x", hold="run/1"), "run"), "no hold 'run'; its holds are 'run/1'"),
        (lambda cc, sent: cc.release_holds(prefix="order"), "'order'; there are holds at or under 'orders'"),
        (lambda cc, sent: cc.release_holds(name="orders/-/-/3/x"), "under 'orders/-/-/1', 'orders/-/-/2'"),
        (lambda cc, sent: cc.renew_holds(prefix="order", ttl="1d"), "at or under 'orders'"),
        (lambda cc, sent: cc.renew_holds(consumer="indx", ttl="1d"), "with holds are 'archive', 'index', 'mail'"),
        (lambda cc, sent: cc.undelete(prefix="order"), "at or under 'orders'"),
        (lambda cc, sent: cc.invalidate_cache(pipeline_version="v7"), "the pipeline version 'v7'"),
    ],
)
def test_a_name_that_matches_nothing_is_logged_with_those_there_are(cc, caplog, mistake, warning):
    send(cc, "2", consumers=["mail"], content="equal bytes")
    outcome = mistake(cc, send(cc, "1", content="equal bytes"))
    assert outcome.warning.endswith(warning)
    assert caplog.messages == [outcome.warning]


def test_a_release_of_a_payload_that_this_service_never_had_is_logged(cc, caplog):
    elsewhere = (sent := send(cc, "1")).to_json().replace(sent.payload.digest.encode(), b"sha256:" + b"1" * 64)
    assert cc.release(elsewhere, consumer="index").released == 0
    assert "has no such payload" in caplog.text


def test_a_key_that_may_not_read_is_warned_without_any_names(service, cc, tenant):
    with service.client(key=cc.create_key(tenants=tenant, scopes=["write"]).key) as writer:
        assert writer.release(send(cc, "1"), consumer="indx").warning == "the message has no consumer 'indx'"
        assert "orders" not in writer.release_holds(prefix="order").warning


def test_a_repeated_release_is_quiet_also_once_the_hold_is_purged(service, cc, caplog):
    shared, alone = send(cc, "1"), send(cc, "2", consumers=["index"], hold="run/1")
    for passing in (0, GRACE, 8 * DAY, 0):
        for envelope in (shared, alone):
            cc.release(envelope, consumer="index")
        cc.release(alone, "run/1")
        run_for(service, passing)
    assert caplog.messages == []
    assert cc.release(shared, consumer="indx").warning.endswith("'archive', 'index'")
    assert cc.release_holds(name="orders/-/-/1/index", missing_ok=True).warning  # so it was purged
    assert len(caplog.messages) == 1
