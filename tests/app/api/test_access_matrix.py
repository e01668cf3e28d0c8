"""Every route of the application, against every kind of caller."""

from functools import partial
from typing import NamedTuple

import pytest
from fastapi.routing import iter_route_contexts

from coatcheck_app.api.application import create_api
from coatcheck_app.settings import Settings
from tests.support.raw_http import RawHttp, problem

SCOPES = {"read", "write", "admin"}
CONSOLE = "/console"  # an application of its own, with its own matrix


class Call(NamedTuple):
    needs: str
    """`nothing`, `a key`, or a scope."""
    status: int = 200
    body: str | None = None
    query: dict = {}  # noqa: RUF012
    stranger: int = 403
    """What a key with every scope gets, if it is another tenant's."""


ENVELOPE = "{envelope}"
BY_KEY = {"tenant": None}
MATRIX = {
    "GET /healthz": Call("nothing", stranger=200),
    "GET /readyz": Call("nothing", stranger=200),
    "GET /metrics": Call("nothing", stranger=200),
    "GET /openapi.json": Call("nothing", stranger=200),
    "HEAD /openapi.json": Call("nothing", stranger=200),
    "GET /v1/signed/{token}": Call("nothing", stranger=200),
    "HEAD /v1/signed/{token}": Call("nothing", stranger=200),
    "GET /v1/whoami": Call("a key", query=BY_KEY, stranger=200),
    "GET /v1/payloads": Call("read"),
    "GET /v1/payloads/{digest}": Call("read"),
    "HEAD /v1/payloads/{digest}": Call("read"),
    "GET /v1/payloads/{digest}/details": Call("read"),
    "POST /v1/payloads/{digest}/signed-url": Call("read"),
    "POST /v1/resolve": Call("read", body=ENVELOPE, query=BY_KEY),
    "GET /v1/usage": Call("read"),
    "GET /v1/stats": Call("read"),
    "GET /v1/holds": Call("read"),
    "GET /v1/records/{kind}/{key}": Call("read"),
    "POST /v1/payloads": Call("write", 201, "new bytes"),
    "PUT /v1/payloads": Call("write", 201, "new bytes"),
    "POST /v1/payloads/{digest}/check-in": Call("write", 201, query={"hold": "new"}),
    "POST /v1/envelopes": Call("write", 201, '{{"value": {{"a": "new"}}, "offload": ["/a"]}}'),
    "POST /v1/hold": Call("write", body=ENVELOPE, query=BY_KEY | {"hold": "new"}),
    "POST /v1/release": Call("write", body=ENVELOPE, query=BY_KEY | {"hold": "kept"}),
    "PUT /v1/payloads/{digest}/holds/{name}": Call("write", query={"ttl": "never"}),
    "DELETE /v1/payloads/{digest}/holds/{name}": Call("write"),
    "POST /v1/holds/renew": Call("write", query={"name": "kept", "ttl": "never"}),
    "POST /v1/holds/release": Call("write", query={"name": "kept"}),
    "POST /v1/undelete": Call("write", body=ENVELOPE, query=BY_KEY),
    "PUT /v1/records/{kind}/{key}": Call("write", 201, ENVELOPE, BY_KEY),
    "DELETE /v1/records/cache": Call("write", query={"pipeline_version": "v1"}),
    "DELETE /v1/records/cache/{key}": Call("write"),
    "DELETE /v1/payloads/{digest}": Call("admin"),
    "POST /v1/erase": Call("admin", body=ENVELOPE, query=BY_KEY),
    "DELETE /v1/tenants/{tenant}": Call("admin", query=BY_KEY),
    "POST /v1/keys": Call("admin", 201, '{{"tenants": ["{tenant}"], "scopes": ["admin"]}}', BY_KEY),
    "GET /v1/keys": Call("admin", query=BY_KEY, stranger=200),
    "DELETE /v1/keys/{key_id}": Call("admin", query=BY_KEY, stranger=404),
}


def test_the_matrix_has_every_route_of_the_application():
    routes = {
        f"{method} {route.path_format}"
        for route in iter_route_contexts(create_api(Settings()).routes)
        if not f"{route.path}/".startswith(f"{CONSOLE}/")
        for method in route.methods or ["MOUNT"]
    }
    assert routes == set(MATRIX)


@pytest.fixture
def service(shared_service):
    return shared_service


@pytest.fixture
def names(cc, http, tenant):
    """What the tenant has, by the names that paths and bodies use."""
    envelope = cc.put(b"the tenant's own", hold="kept")
    digest = envelope.payload.digest
    assert http("PUT", "/v1/records/cache/entry", envelope.to_json(), pipeline_version="v1").status == 201
    return {
        "tenant": tenant,
        "envelope": envelope.to_json().decode(),
        "digest": digest,
        "name": "kept",
        "kind": "cache",
        "key": "entry",
        "key_id": cc.create_key(tenants=tenant, scopes=["read"]).id,
        "token": http("POST", f"/v1/payloads/{digest}/signed-url").json()["url"].rpartition("/")[2],
    }


def send(service, names, route, key, **query):
    (method, path), call = route.split(), MATRIX[route]
    body = call.body and call.body.format(**names)
    return RawHttp(service.url, key, names["tenant"])(method, path.format(**names), body, **call.query | query)


def belongings(owner):
    paths = ("/v1/payloads", "/v1/holds", "/v1/records/cache/entry")
    return [owner("GET", path).json() for path in paths] + [owner("GET", "/v1/keys", tenant=None).json()]


@pytest.mark.parametrize("route", MATRIX)
def test_a_route_serves_only_its_callers_and_a_refusal_changes_nothing(service, cc, http, tenant, names, route):
    def key(*scopes, tenants=tenant):
        return cc.create_key(tenants=tenants, scopes=scopes).key

    call, ask = MATRIX[route], partial(send, service, names, route)
    revoked = cc.create_key(tenants=tenant, scopes=SCOPES)
    cc.revoke_key(revoked.id)
    unknown = {"no key": None, "an unknown key": "cck_unknown", "a revoked key": revoked.key}
    keys = unknown | {scope: key(scope) for scope in SCOPES} | {"a stranger": key(*SCOPES, tenants=f"{tenant}-2")}
    expected = {
        **dict.fromkeys(unknown, call.status if call.needs == "nothing" else 401),
        **{scope: 403 if call.needs in SCOPES - {scope} else call.status for scope in SCOPES},
        "a stranger": call.stranger,
    }
    owner = http.using(key(*SCOPES), tenant)
    before = belongings(owner)

    replies = {caller: ask(keys[caller]) for caller in keys if expected[caller] >= 400}
    assert belongings(owner) == before
    replies |= {caller: ask(keys[caller]) for caller in keys if expected[caller] < 400}
    assert {caller: reply.status for caller, reply in replies.items()} == expected
    assert names["key_id"].encode() not in replies["a stranger"].data or "{key_id}" in route


@pytest.mark.parametrize(
    "route",
    [route for route, call in MATRIX.items() if call.needs == "write"],
)
def test_no_route_lets_a_key_without_the_admin_scope_lock_a_hold(service, cc, http, tenant, names, route):
    writer = cc.create_key(tenants=tenant, scopes=["read", "write"]).key
    reply = send(service, names, route, writer, locked="true")
    assert problem(reply) == (403, "denied") or "locked: unknown field" in reply.json()["detail"]


def test_an_envelope_in_a_body_does_not_reach_into_another_tenant(service, cc, http, tenant, names):
    own = f"{tenant}-2"
    stranger = http.using(cc.create_key(tenants=own, scopes=SCOPES).key)
    for envelope in (names["envelope"], names["envelope"].replace(tenant, own)):
        for method, path, body in [
            ("POST", "/v1/resolve", envelope),
            ("POST", "/v1/hold", envelope),
            ("PUT", "/v1/records/output/a", f"[{envelope}]"),
            ("POST", "/v1/envelopes", f'{{"value": [null], "attach": {{"/0": {envelope}}}}}'),
        ]:
            status, _ = problem(stranger(method, path, body))
            assert status == (404 if own in envelope else 403), path
