"""Calls that change many things go a page at a time."""

import pytest

from coatcheck import Client
from tests.sdk.faulty_proxy import FaultyProxy
from tests.support.inspecting import GRACE, HOUR, fate
from tests.support.raw_http import problem


def pages(http, method, path, counted, between=lambda: None, **query):
    counts, cursor = [], None
    while cursor or not counts:
        reply = http(method, path, limit=2, cursor=cursor, **query).json()
        counts.append(reply[counted])
        cursor = reply.get("cursor")
        between()
    return counts


def test_each_large_change_is_made_a_page_at_a_time(service, cc, http, tenant):
    envelopes = [cc.put(bytes(size), hold="run/a") for size in range(5)]
    assert pages(http, "POST", "/v1/holds/renew", "renewed", prefix="run", ttl="1d") == [2, 2, 1]
    assert pages(http, "POST", "/v1/holds/release", "released", prefix="run") == [2, 2, 1]
    service.advance(GRACE)
    assert pages(http, "POST", "/v1/undelete", "undeleted", prefix="run") == [2, 2, 1]
    assert {fate(cc, each) for each in envelopes} == {"held"}
    assert pages(http, "DELETE", f"/v1/tenants/{tenant}", "erased", tenant=None) == [2, 2, 1]
    for key in "abcde":
        cc.put_record("cache", key, cc.wrap(1), pipeline_version="v1")
    assert pages(http, "DELETE", "/v1/records/cache", "invalidated", pipeline_version="v1") == [2, 2, 1]


def test_a_tenants_records_are_erased_over_several_pages(cc, http, tenant):
    for key in "abcde":
        cc.put_record("output", key, cc.wrap(key))
    assert pages(http, "DELETE", f"/v1/tenants/{tenant}", "erased", tenant=None) == [0, 0, 1, 2, 2, 0]
    assert [cc.get_record("output", key) for key in "abcde"] == [None] * 5


def test_undeleting_since_spans_tenants_and_counts_back_from_the_first_page(service, cc, http, tenant):
    tenants = [tenant, f"{tenant}-b"]
    for each in tenants:
        with cc.context(tenant=each):
            cc.put_many([b"1", b"2", b"3"], ttl="1h")
    service.advance(HOUR)
    both = http.using(cc.create_key(tenants=tenants, scopes=["write"]).key)
    assert pages(both, "POST", "/v1/undelete", "undeleted", lambda: service.advance(600), since="5m") == [2, 2, 2, 0]


@pytest.mark.parametrize("cursor", ["x", "1-x", "9" * 30 + "-x"])
def test_a_cursor_that_no_call_gave_is_refused(http, cursor):
    assert problem(http("POST", "/v1/holds/release", prefix="run", cursor=cursor)) == (400, "invalid-request")


def test_a_renewal_that_times_out_goes_on_from_where_it_was(service, cc, tenant):
    for size in range(6):
        cc.put(bytes(size), hold=[f"run/{each}" for each in range(100)], ttl="1h")
    with FaultyProxy(service.port) as proxy, Client(proxy.url, key=service.key, tenant=tenant, timeout=2) as client:
        proxy.faults.extend([(None,), ("stall download", 0)])
        assert client.renew_holds(prefix="run", ttl="never").renewed == 600
    first, second, repeated, last = (path for _, path, _ in proxy.requests)
    assert first != second == repeated != last
    assert {hold.expires_at for hold in cc.list_holds(limit=1000).items} == {None}
