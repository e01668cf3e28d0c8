import collections
import os
import random
import re

import pytest

from coatcheck import InvalidRequestError, TooLargeError, jsontext
from coatcheck.errors import UnsupportedValueError

ORDER = {"id": 7, "customer": {"id": "c-1", "notes": "n" * 5000}, "lines": ["l" * 10] * 300, "pdf": b"p" * 9000}


@pytest.mark.parametrize(
    ("budget", "stored"),
    [
        (30_000, set()),
        (12_000, {"/pdf"}),
        (6000, {"/pdf", "/customer/notes"}),
        (1500, {"/pdf", "/customer/notes", "/lines"}),
    ],
)
def test_the_fewest_largest_fields_go_and_the_small_ones_stay_readable(client, budget, stored):
    payload = client.wrap(ORDER, budget=budget).payload
    assert {pointer for pointer, field in payload.fields.items() if field.kind == "ref"} == stored
    assert (payload.data["id"], payload.data["customer"]["id"]) == (7, "c-1")


def test_the_whole_value_goes_as_a_last_resort(client):
    envelope = client.wrap(ORDER, budget=400)
    assert (envelope.payload.kind, envelope.payload.encoding) == ("ref", "payload")
    assert client.unwrap(envelope).value() == ORDER


@pytest.mark.parametrize("value", ["t" * 2000, b"b" * 2000, {"a": "é" * 1000, "b": 1}], ids=type)
def test_a_value_one_byte_either_side_of_the_budget_reads_back_the_same(watched, proxy, value):
    size = len(watched.wrap(value).to_json())
    for budget in (size + 1, size, size - 1):
        assert not proxy.requests
        message = watched.wrap(value, budget=budget).to_json()
        assert len(message) <= budget
        assert watched.unwrap(message).value() == value
    assert proxy.requests


def test_a_budget_that_cannot_be_met_stores_nothing(watched, proxy):
    with pytest.raises(TooLargeError, match="for control and routing"):
        watched.wrap(ORDER, budget=1000, routing={"long": "r" * 1000})
    with pytest.raises(InvalidRequestError, match="cannot stay inline"):
        watched.wrap(ORDER, keep_inline="/customer/id", offload="/customer")
    assert not proxy.requests


def holding_itself():
    (value := []).append(value)
    return value


@pytest.mark.parametrize("bad", [float("nan"), {1}, (1,), {1: 2}, "\ud800", object(), holding_itself()], ids=type)
@pytest.mark.parametrize("padding", [0, 500_000])
def test_what_would_not_read_back_is_refused_by_its_path_at_any_size(cc, bad, padding):
    with pytest.raises(UnsupportedValueError, match=re.escape("/a~1b/1")):
        cc.wrap({"a/b": [0, bad], "pad": "x" * padding})


def test_a_dict_that_looks_like_a_reference_is_only_data(watched, cc, proxy):
    look_alike = cc.put(b"secret").to_dict()
    for value in (look_alike, {"inside": look_alike["payload"]}):
        assert watched.unwrap(watched.wrap(value).to_json()).value() == value
    assert not proxy.requests


def test_thousands_of_binary_fields_take_few_requests(watched, proxy):
    value = [{"id": number, "thumbnail": os.urandom(200)} for number in range(5000)]
    assert watched.unwrap(watched.wrap(value).to_json()).value() == value
    assert len(proxy.requests) <= 4


@pytest.mark.parametrize(("count", "size"), [(5000, 2000), (500, 5000), (100, 100_000)])
@pytest.mark.parametrize("keep_inline", [(), "/id"])
def test_many_binary_fields_share_an_upload(cc, count, size, keep_inline):
    scans = [random.Random(number).randbytes(size) for number in range(count)]
    value = {"id": 7, "scans": scans, "video": b"v" * 300_000}
    envelope = cc.wrap(value, keep_inline=keep_inline)
    assert len(cc.list_payloads().items) == 2  # the video has its own
    assert cc.unwrap(envelope.to_json()).value() == value
    assert cc.get(envelope, "/scans/99") == scans[99]
    assert not keep_inline or envelope.payload.data["id"] == 7


def test_the_largest_binary_fields_go_alone_when_one_upload_has_no_room_for_all(cc):
    value = [random.Random(number).randbytes(200_000 + number) for number in range(130)]
    envelope = cc.wrap(value)
    assert sorted(each.size for each in cc.references(envelope))[:-1] == list(map(len, value[121:]))
    assert cc.unwrap(envelope).value() == value


def test_a_dicts_keys_come_back_sorted_so_an_ordered_dict_in_another_order_is_refused(cc):
    for value in ({"b": 1, "a": 2}, collections.OrderedDict(a=2, b=1)):
        assert list(cc.unwrap(cc.wrap(value).to_json()).value()) == ["a", "b"]
    value.move_to_end("a")
    with pytest.raises(UnsupportedValueError, match=r"'/ranks'.*keys sorted"):
        cc.wrap({"ranks": value})


def test_many_named_fields_go_each_with_its_own_bytes(cc):
    pages = [{"number": number, "body": {"scan": bytes([number % 3])}} for number in range(2000)]
    offload, keep_inline = ([f"/{number}/{name}" for number in range(2000)] for name in ("body", "number"))
    envelope = cc.wrap(pages, budget=1 << 20, offload=offload, keep_inline=keep_inline)
    assert set(envelope.payload.fields) == set(offload)
    assert cc.unwrap(envelope.to_json()).value() == pages


@pytest.mark.parametrize(
    "around", [lambda bulk: {"é": ["x"], "m": bulk, "a\n": 1}, lambda bulk: ["x", {"in": bulk}, []]]
)
def test_the_bulk_of_a_value_is_written_as_json_only_once(cc, monkeypatch, around):
    value, sizes, dump = around([{"n": number} for number in range(2000)]), [], jsontext.dump
    monkeypatch.setattr(jsontext, "dump", lambda node: sizes.append(len(written := dump(node))) or written)
    envelope = cc.wrap(value, budget=2000)
    assert (len(envelope.payload.fields), sum(size > 2000 for size in sizes)) == (1, 1)
    assert cc.unwrap(envelope).value() == value
