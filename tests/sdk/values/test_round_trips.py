"""Any value and budget: the same value back, within the budget, in the same bytes wherever it is wrapped."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coatcheck import Claim, TooLargeError
from coatcheck.errors import InvalidEnvelopeError
from tests.support.raw_http import RawHttp

EXAMPLES = settings(
    max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)

_repeats = st.sampled_from([1, 1, 40, 300])
_text = st.text(max_size=12) | st.sampled_from(["\0", '"\\', "\uffff", "coatcheck"])
_keys = st.text("ab/~0é\0", max_size=3) | st.sampled_from(["coatcheck", "kind", "fields"])
_scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.builds(str.__mul__, _text, _repeats)
)
_binary = st.builds(bytes.__mul__, st.binary(max_size=12), _repeats)


def trees_of(leaves):
    def around(members):
        return st.lists(members, max_size=6) | st.dictionaries(_keys, members, max_size=6)

    return st.recursive(leaves, around, max_leaves=25) | around(around(leaves))


VALUES, JSON_VALUES = trees_of(_scalars | _binary), trees_of(_scalars)
BUDGETS = st.integers(330, 3000) | st.integers(330, 20_000)

WRAP_ELSEWHERE = """
import pickle, sys
from coatcheck import Client
cc = Client(sys.argv[1], key=sys.argv[2], tenant=sys.argv[3])
while True:
    value, options = pickle.load(sys.stdin.buffer)
    print(cc.wrap(value, **options).to_json().hex(), flush=True)
"""


def exactly(value):
    """Tells 1 from 1.0 from True, and ignores the order of keys."""
    return json.dumps(value, sort_keys=True, default=repr)


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(member) for key, member in reversed(value.items())}
    return list(map(reordered, value)) if isinstance(value, list) else value


@pytest.fixture
def wrap_elsewhere(shared_service, tenant):
    command = [sys.executable, "-c", WRAP_ELSEWHERE, shared_service.url, shared_service.key, tenant]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def wrap(value, **options):
            pickle.dump((value, options), process.stdin)
            process.stdin.flush()
            return bytes.fromhex(process.stdout.readline().decode())

        yield wrap
        process.kill()


@EXAMPLES
@given(VALUES, BUDGETS, st.booleans())
def test_any_value_reads_back_from_the_same_bytes_in_two_processes(cc, wrap_elsewhere, value, budget, hashed):
    before = copy.deepcopy(value)
    message = cc.wrap(value, budget=budget, hashed=hashed).to_json()
    assert len(message) <= budget
    assert repr(value) == repr(before)
    assert exactly(cc.unwrap(message).value()) == exactly(value)
    assert wrap_elsewhere(reordered(value), budget=budget, hashed=hashed) == message


@EXAMPLES
@given(JSON_VALUES, BUDGETS)
def test_the_service_makes_the_sdks_envelope_and_puts_its_json_together(cc, shared_service, tenant, value, budget):
    http = RawHttp(shared_service.url, shared_service.key, tenant)
    options = {"budget": budget + 200, "control": {"item": {"id": "a"}}, "routing": {"k": "v"}, "consumers": ["c"]}
    message = http("POST", "/v1/envelopes", json.dumps({"value": value, **options})).data
    resolved = http("POST", "/v1/resolve", message).data
    assert exactly(resolved.decode() if isinstance(value, str) else json.loads(resolved)) == exactly(value)
    assert cc.wrap(value, **options).to_json() == message


@EXAMPLES
@given(VALUES, BUDGETS, BUDGETS, BUDGETS)
def test_a_value_is_the_same_after_it_is_forwarded_embedded_and_nested(cc, value, first, second, third):
    forwarded = cc.wrap(cc.unwrap(cc.wrap(value, budget=first)), budget=second)
    embedded = cc.wrap({"in": [cc.unwrap(forwarded), forwarded, Claim(forwarded)]}, budget=third)
    nested = cc.wrap(embedded, budget=first)
    assert [len(forwarded.to_json()) <= second, len(embedded.to_json()) <= third, len(nested.to_json()) <= first] == [
        True
    ] * 3
    inner = cc.unwrap(cc.unwrap(nested.to_json()).value())
    assert exactly(inner.value()) == exactly({"in": [value] * 3})
    assert exactly(inner.field("/in/1")) == exactly(value)


@EXAMPLES
@given(st.dictionaries(st.sampled_from("abcde"), VALUES, min_size=2), BUDGETS)
def test_named_fields_stay_or_go_as_asked_or_the_error_says_what_does_not_fit(cc, proxy, value, budget):
    kept, sent, *_ = value
    try:
        envelope = cc.wrap(value, budget=budget, keep_inline=kept, offload=sent)
    except TooLargeError as error:
        assert f"/{kept}" in str(error)  # noqa: PT017
        return
    assert len(envelope.to_json()) <= budget
    assert envelope.payload.fields[f"/{sent}"].kind == "ref"
    assert exactly(cc.unwrap(envelope).value()) == exactly(value)
    with type(cc)(proxy.url, key="unused") as offline:
        assert exactly(offline.unwrap(envelope).field(kept)) == exactly(value[kept])
    assert not proxy.requests


def test_the_service_attaches_references_as_the_sdk_does(cc, shared_service, tenant):
    http, scan = RawHttp(shared_service.url, shared_service.key, tenant), cc.put(b"%PDF")
    request = {"value": {"id": 1, "files": [None]}, "attach": {"/files/0": scan.to_dict()}}
    message = http("POST", "/v1/envelopes", json.dumps(request)).data
    assert message == cc.wrap({"id": 1, "files": [scan]}).to_json()
    assert http("POST", "/v1/resolve", message, field="/files/0").data == b"%PDF"
    assert "/files/0" in http("POST", "/v1/resolve", message).json()["detail"]
    request["attach"] = {"/id": scan.to_dict()}
    assert "null" in http("POST", "/v1/envelopes", json.dumps(request)).json()["detail"]


@pytest.mark.parametrize("member", ["1e999", '"\\ud800"'])
def test_stored_json_that_cannot_be_written_again_is_a_typed_error(cc, member):
    document = cc.put(f'{{"a": {member}, "b": null}}', content_type="application/json").to_dict()
    document["payload"]["fields"] = {"/b": cc.put("offloaded").to_dict()["payload"]}
    with pytest.raises(InvalidEnvelopeError, match="not usable JSON"):
        cc.get(document)
