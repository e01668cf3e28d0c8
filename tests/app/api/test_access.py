"""What holds for every call of the OpenAPI document, and for keys and tenants."""

import re

import pytest

from coatcheck.errors import DeniedError, NotFoundError
from coatcheck.names import digest_of
from coatcheck_app.service import keys
from tests.support.inspecting import blob_file
from tests.support.raw_http import RawHttp, problem

SCOPES = {"read", "write", "admin"}


@pytest.fixture(scope="module")
def calls(service):
    """The method, a path and the description of each call that takes a key."""
    paths = RawHttp(service.url, None)("GET", "/openapi.json").json()["paths"]
    described = [
        (method.upper(), re.sub(r"\{\w+\}", "x", path.replace("{digest}", digest_of(b"x"))), call)
        for path, methods in paths.items()
        for method, call in methods.items()
        if method != "head"
    ]
    assert {path for _, path, call in described if not call.get("security")} == {
        "/healthz",
        "/readyz",
        "/metrics",
        "/v1/signed/x",
    }
    return [each for each in described if each[2].get("security")]


def test_every_call_refuses_a_missing_unknown_or_revoked_key(cc, http, calls):
    revoked = cc.create_key(tenants="*", scopes=SCOPES)
    cc.revoke_key(revoked.id)
    for key in (None, "cck_unknown", "caf\xe9", revoked.key):
        for method, path, _ in calls:
            reply = http.using(key)(method, path)
            assert (problem(reply), reply.headers["WWW-Authenticate"]) == ((401, "unauthenticated"), "Bearer"), path


def test_a_key_in_use_stops_at_once_when_another_process_revokes_it(service, cc, http):
    made = cc.create_key(tenants="acme", scopes=["read"])
    assert [http.using(made.key)("GET", "/v1/whoami").status for _ in range(2)] == [200, 200]
    with service.catalog() as database:
        keys.revoke(database, None, made.id)
    assert problem(http.using(made.key)("GET", "/v1/whoami")) == (401, "unauthenticated")


@pytest.mark.parametrize("lacking", sorted(SCOPES))
def test_no_scope_implies_another(cc, http, tenant, calls, lacking):
    caller = http.using(cc.create_key(tenants=[tenant, "x"], scopes=SCOPES - {lacking}).key)
    for method, path, call in calls:
        assert (caller(method, path).status == 403) == (call["security"] == [{"ApiKey": [lacking]}]), (method, path)


def test_every_call_refuses_an_unknown_parameter(http, calls):
    for method, path, _ in calls:
        assert "dry_run" in http(method, path, tenant=None, dry_run="true").json().get("detail", ""), (method, path)


def test_every_call_refuses_two_values_for_one_parameter(http, calls):
    for method, path, call in calls:
        for parameter in call.get("parameters", []):
            if parameter["in"] == "query" and parameter["schema"].get("type") != "array":
                reply = http(method, path, **{"tenant": None, parameter["name"]: ["1", "2"]})
                assert "twice" in reply.json().get("detail", ""), (method, path, parameter["name"])


def test_another_tenant_is_refused_alike_whether_or_not_its_payload_exists(cc, http, tenant):
    stranger = http.using(cc.create_key(tenants="stranger", scopes=SCOPES).key, tenant)
    envelope, path = cc.put(b"secret").to_json(), f"/v1/payloads/{digest_of(b'secret')}"

    def attempts():
        return [
            *(stranger("GET", each) for each in (path, f"{path}/details", "/v1/payloads", "/v1/holds", "/v1/usage")),
            *(stranger("POST", f"{path}/{action}") for action in ("check-in", "signed-url")),
            *(stranger(method, f"{path}/holds/a") for method in ("PUT", "DELETE")),
            *(stranger("POST", f"/v1/{action}", envelope, tenant=None) for action in ("resolve", "hold")),
            stranger("POST", "/v1/release", envelope, tenant=None, hold="a"),
            stranger("POST", "/v1/holds/release", name="a"),
            stranger("POST", "/v1/holds/renew", name="a", ttl="1d"),
            stranger("POST", "/v1/payloads", b"secret"),
            stranger("DELETE", path),
            stranger("DELETE", f"/v1/tenants/{tenant}", tenant=None),
        ]

    while_there = attempts()
    assert cc.erase(envelope).erased == 1
    assert set(map(problem, while_there)) == {(403, "denied")}
    assert [reply.data for reply in while_there] == [reply.data for reply in attempts()]


def test_tenants_share_no_payload_blob_or_hold(service, cc, http, tenant):
    other = service.client(tenant=f"{tenant}-other")
    theirs = other.put(b"same", hold="a")
    assert http("POST", f"/v1/payloads/{theirs.payload.digest}/check-in").status == 404
    assert problem(http("POST", "/v1/resolve", theirs.to_json())) == (403, "tenant-mismatch")
    assert blob_file(service, cc.put(b"same", hold="a")) != blob_file(service, theirs)
    assert (cc.release_holds(name="a").released, cc.erase_tenant(tenant).erased) == (1, 1)
    assert (other.get(theirs), other.details(theirs).holds[0].released_at) == (b"same", None)


def test_a_call_that_names_no_tenant_gets_its_keys_only_one(service, cc, http):
    def usage_by(tenants):
        return http.using(cc.create_key(tenants=tenants, scopes=["read"]).key)("GET", "/v1/usage")

    assert http.using(service.key)("GET", "/v1/usage").json()["tenant"] == "default"
    assert usage_by(["acme"]).json()["tenant"] == "acme"
    assert problem(usage_by(["a", "b"])) == problem(usage_by(["*"])) == (400, "tenant-required")


def test_a_key_creates_lists_and_revokes_only_within_its_own_reach(service, cc, tenant):
    own = cc.create_key(tenants=tenant, scopes=["admin", "read"])
    wider = cc.create_key(tenants=[tenant, "other"], scopes=["read"])
    admin = service.client(key=own.key)
    for tenants, scopes in [("*", ["read"]), ([tenant, "other"], ["read"]), (tenant, ["write"])]:
        with pytest.raises(DeniedError):
            admin.create_key(tenants=tenants, scopes=scopes)
    with pytest.raises(NotFoundError):
        admin.revoke_key(wider.id)
    made = admin.create_key(tenants=tenant, scopes=["read"], name="reports")
    assert admin.revoke_key(made.id).revoked_at == admin.revoke_key(made.id).revoked_at is not None
    first = admin.list_keys(limit=1)
    second = admin.list_keys(limit=1, cursor=first.cursor)
    assert ([key.id for key in first.items + second.items], second.cursor) == (sorted([own.id, made.id]), None)


def test_a_secret_is_shown_once_and_never_stored_or_logged(service, cc, http):
    made = cc.create_key(tenants="acme", scopes=["read"])
    assert http.using(made.key)("GET", "/v1/whoami").json()["id"] == made.id
    with service.catalog() as database, database.engine.connect() as connection:
        stored = str(connection.exec_driver_sql("SELECT * FROM coatcheck_api_keys").all())
    assert made.id in stored
    assert made.key not in stored + service.log + http("GET", "/v1/keys", tenant=None, limit=1000).data.decode()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "not JSON"),
        ('{"tenants": [], "scopes": ["read"]}', "at least one tenant"),
        ('{"tenants": ["a"], "scopes": ["root"]}', "scopes"),
        ('{"tenants": ["a\\u0000"], "scopes": ["read"]}', "not a tenant"),
        ('{"tenants": ["a"], "scopes": ["read"], "name": "\\u0000"}', "name"),
    ],
)
def test_a_bad_key_request_is_named(http, body, cause):
    reply = http("POST", "/v1/keys", body, tenant=None)
    assert problem(reply) == (400, "invalid-request")
    assert cause in reply.json()["detail"]


def test_a_wrong_path_method_or_digest_is_a_problem_of_its_own(http):
    assert problem(http("GET", "/v2/payloads")) == (404, "not-found")
    assert problem(http("GET", "/v1/resolve")) == (405, "method-not-allowed")
    assert "no slash" in http("PUT", "/v1/payloads/report.pdf", b"x").json()["detail"]
    for method, path in [("GET", "abc"), ("DELETE", "abc"), ("GET", "abc/details"), ("POST", "abc/check-in")]:
        assert "not a digest" in http(method, f"/v1/payloads/{path}").json()["detail"]


def test_health_and_metrics_need_no_key_and_name_no_tenant(cc, http, tenant):
    cc.put(b"x")
    anyone = http.using(None)
    assert anyone("GET", "/healthz").json() == anyone("GET", "/readyz").json() == {"status": "ok"}
    metrics = anyone("GET", "/metrics").data.decode()
    assert 'coatcheck_call_seconds_count{call="check_in",status="201"}' in metrics
    assert tenant not in metrics


def test_a_revoked_configured_admin_key_stays_revoked(serve):
    first, second = "the-first-admin-key", "the-second-admin-key"
    service = serve(admin_key=first)
    service.cli("keys", "revoke", "configured-admin")
    for configured in (first, second, first):
        with service.down():
            service.configure(admin_key=configured)
        assert RawHttp(service.url, first)("GET", "/v1/whoami").status == 401
    assert "has been revoked" in service.log
