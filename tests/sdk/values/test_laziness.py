import asyncio
import copy
import os
import pickle

import pytest
from pydantic import BaseModel

from coatcheck import AsyncClient, Claim, Client, GoneError, InvalidRequestError, TooLargeError
from coatcheck.errors import TenantMismatchError

MIB = 1 << 20


class Case(BaseModel):
    title: str
    files: dict[str, list[Claim[bytes]]]


@pytest.fixture
def seen(shared_service, proxy, tenant):
    with Client(proxy.url, key=shared_service.key, tenant=tenant) as client:
        yield client


def test_a_field_fetches_only_what_holds_it(watched, cc, proxy):
    value = {"id": 7, "a": os.urandom(MIB), "b": {"text": "t" * MIB}}
    parcel = watched.unwrap(cc.wrap(value).to_json())
    assert (parcel.field("/id"), proxy.requests) == (7, [])
    assert (parcel.field("/b"), proxy.downloaded) == (value["b"], MIB)
    assert parcel.open("/a").read() == value["a"]


def test_a_value_past_the_cap_is_refused_before_it_is_fetched(watched, cc, proxy):
    parcel = watched.unwrap(cc.wrap([os.urandom(MIB), os.urandom(MIB)]))
    with pytest.raises(TooLargeError, match="one by one"):
        parcel.value(max_size=2 * MIB - 1)
    assert not proxy.requests


def test_claims_deep_in_a_model_are_forwarded_without_their_bytes(seen, cc, proxy):
    contents = [os.urandom(MIB), os.urandom(MIB), b"small"]
    message = cc.wrap(Case(title="deed", files={"scans": [contents[0], cc.put(contents[1]), contents[2]]}))
    case = seen.unwrap(message.to_json()).value(Case)
    assert not proxy.requests
    forwarded = seen.wrap(case.model_copy(update={"title": "copy"}))
    assert proxy.downloaded + proxy.uploaded < 2000
    assert [claim.get() for claim in seen.unwrap(forwarded).value(Case).files["scans"]] == contents


def test_an_async_clients_claim_is_awaited(cc, shared_service, tenant):
    async def main():
        async with shared_service.client(AsyncClient, tenant=tenant) as client:
            (claim,) = (await client.unwrap(message).value(Case)).files["a"]
            with pytest.raises(TypeError, match="aget"):
                claim.get()
            return await claim.aget()

    message = cc.wrap(Case(title="", files={"a": [b"x" * MIB]}))
    assert asyncio.run(main()) == b"x" * MIB


def test_an_awaited_claim_is_fetched_with_the_client_that_it_is_given(seen, cc, proxy):
    claim = cc.unwrap(cc.wrap(b"x" * MIB)).value(Claim[bytes])
    assert (asyncio.run(claim.aget(seen)), proxy.downloaded) == (b"x" * MIB, MIB)


def test_a_claim_is_made_of_an_envelope_and_not_of_its_json(cc):
    with pytest.raises(TypeError, match=r"Claim\.of"):
        Claim(cc.wrap(1).to_json())


def test_printing_comparing_copying_and_pickling_make_no_request_and_show_no_key(seen, cc, proxy, shared_service):
    parcel = seen.unwrap(cc.wrap(Case(title="", files={"a": [b"x" * MIB]})))
    for lazy in (parcel, parcel.value(Case)):
        assert copy.copy(lazy) == copy.deepcopy(lazy) == pickle.loads(pickle.dumps(lazy)) == lazy
        assert shared_service.key.encode() not in repr(lazy).encode() + pickle.dumps(lazy)
    assert not proxy.requests


class TestFanOut:
    @pytest.fixture
    def wrap(self, cc):
        return lambda value, item, *consumers, **options: cc.wrap(
            value, control={"item": {"id": item}}, consumers=consumers, **options
        )

    @pytest.fixture
    def release(self, cc, shared_service):
        def release(message, consumer):
            cc.release(message, consumer=consumer)
            shared_service.advance(20 * 60)

        return release

    @pytest.mark.parametrize("budget", [400, 262_144], ids=["whole", "by field"])
    def test_the_payload_goes_with_the_last_consumer(self, cc, wrap, release, budget):
        value = {"a": os.urandom(MIB), "b": os.urandom(MIB)}
        message = wrap(value, "m", "ocr", "index", budget=budget)
        release(message, "ocr")
        assert cc.unwrap(message).value() == value
        release(message, "index")
        assert cc.list_payloads().items == []

    def test_it_goes_at_the_ttl_if_a_consumer_never_releases(self, cc, wrap, shared_service):
        message = wrap(os.urandom(MIB), "m", "ocr", ttl="1h")
        shared_service.advance(3601)
        with pytest.raises(GoneError):
            cc.get(message)

    def test_two_messages_with_equal_bytes_do_not_end_each_other(self, cc, wrap, release):
        first, second = (wrap(b"x" * MIB, item, "ocr") for item in "12")
        release(first, "ocr")
        assert cc.get(second) == b"x" * MIB

    @pytest.mark.parametrize("form", ["parcel", "claim in a value", "nested envelope"])
    def test_a_message_that_is_forwarded_outlives_its_sources_release(self, cc, wrap, release, form):
        first = wrap({"scan": b"x" * MIB}, "1", "ocr", budget=400)
        value = {"parcel": cc.unwrap(first), "claim in a value": [Claim(first)], "nested envelope": first}[form]
        second = cc.derive(first, value, step_id="next", consumers=["ocr"])
        release(first, "ocr")
        assert cc.get(first, "scan") == b"x" * MIB
        release(second, "ocr")
        assert cc.list_payloads().items == []

    def test_forwarding_under_the_same_hold_or_of_what_is_gone_or_foreign_fails(self, cc, wrap, shared_service):
        first = wrap(b"x" * MIB, "1", "ocr")
        with pytest.raises(InvalidRequestError, match="its own step or item id"):
            cc.wrap(cc.unwrap(first), consumers=["ocr"])
        with shared_service.client(tenant="other") as other, pytest.raises(TenantMismatchError):
            other.wrap([first])
        cc.erase(first)
        with pytest.raises(GoneError):
            cc.wrap([first])
