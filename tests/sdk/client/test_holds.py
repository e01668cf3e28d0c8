from datetime import timedelta

import pytest
import urllib3

from coatcheck import GoneError, InvalidRequestError
from coatcheck.errors import LockedError

GRACE = 15 * 60


def test_a_named_hold_outlasts_the_ttl_until_it_is_released(client, shared_service):
    envelope = client.put(b"x", ttl=timedelta(seconds=60))
    assert client.hold(envelope, "audit/ü & ?", ttl="never").expires_at is None
    shared_service.advance(86_400)
    assert client.get(envelope) == b"x"
    assert client.release(envelope, "audit/ü & ?").released == 1
    shared_service.advance(GRACE + 1)
    with pytest.raises(GoneError, match="released"):
        client.get(envelope)


def test_holds_are_renewed_listed_and_released_by_prefix(client):
    for name in ("run-4/a", "run-4/b", "run-42/a"):
        client.put(name, hold=name, ttl="1h")
    assert client.renew_holds(prefix="run-4", ttl="never").renewed == 2
    first = client.list_holds(limit=2)
    holds = first.items + client.list_holds(cursor=first.cursor).items
    assert [(hold.name, hold.expires_at is None) for hold in holds] == [
        ("run-4/a", True),
        ("run-4/b", True),
        ("run-42/a", False),
    ]
    assert client.release_holds(prefix="run-4").released == 2
    with pytest.raises(InvalidRequestError, match="empty prefix"):
        client.release_holds(prefix="")


def test_a_locked_hold_stops_release_and_erasure(client, tenant):
    envelope = client.put(b"x", hold="legal", ttl="1d", locked=True)
    for call in (lambda: client.release(envelope, "legal"), lambda: client.erase(envelope)):
        with pytest.raises(LockedError):
            call()
    assert client.erase_tenant(tenant).locked == client.usage().payloads == 1


def test_holding_or_releasing_an_inline_envelope_makes_no_call(connect, proxy):
    envelope = (client := connect(proxy.url)).wrap({"small": b"bytes"})
    assert (client.hold(envelope, "h").payloads, client.release(envelope, consumer="c").released) == (0, 0)
    assert proxy.requests == []


def test_a_signed_url_reads_without_a_key_until_its_key_is_revoked(client, connect, tenant):
    key = client.create_key(tenants=[tenant], scopes=["read"])
    url = connect(key=key.key).signed_url(client.put(b"x")).url
    assert urllib3.request("GET", url).data == b"x"
    assert client.revoke_key(key.id).revoked_at is not None
    assert urllib3.request("GET", url).status == 401


def test_a_hold_with_no_name_or_ttl_takes_those_of_the_context(client):
    envelope = client.put(b"x")
    with client.context(hold="runs/7", ttl="never"):
        assert client.hold(envelope).expires_at is None
    assert [hold.name for hold in client.list_holds().items] == ["runs/7"]


def test_what_a_locked_hold_keeps_from_a_large_release_or_erasure_is_logged(client, tenant, caplog):
    client.put(b"x", hold="legal", ttl="1d", locked=True)
    assert client.release_holds(prefix="legal").locked == client.erase_tenant(tenant).locked == 1
    assert caplog.messages == ["locked holds kept 1 from being released or erased"] * 2
