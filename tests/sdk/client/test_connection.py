import asyncio
import inspect
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from coatcheck import AsyncClient, Client, DeniedError, TooLargeError, UnavailableError
from coatcheck.errors import ConfigurationError, UnauthenticatedError, UnexpectedReplyError
from coatcheck.units import MIB


def test_both_clients_have_the_same_calls():
    def calls(kind):
        members = inspect.getmembers(kind, lambda member: inspect.isfunction(member))
        return {name: list(inspect.signature(member).parameters)[1:] for name, member in members if name[0] != "_"}

    assert calls(Client) == calls(AsyncClient)


def test_a_passing_failure_is_retried(connect, proxy):
    proxy.faults.extend([("answer", 503, {}), ("answer", 429, {"Retry-After": "0"})])
    assert connect(proxy.url).put(b"x").payload.size == 1
    assert len(proxy.requests) == 3


def test_retries_end_and_say_how_long_to_wait(connect, proxy):
    proxy.faults.extend([("answer", 502, {}), ("answer", 503, {"Retry-After": "7"})])
    with pytest.raises(UnavailableError) as failure:
        connect(proxy.url, retries=1).put(b"x")
    assert (len(proxy.requests), failure.value.facts["retry_after"]) == (2, 7)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (404, UnexpectedReplyError),
        (410, UnexpectedReplyError),
        (200, UnexpectedReplyError),
        (302, UnexpectedReplyError),
        (403, DeniedError),
        (413, TooLargeError),
    ],
)
def test_a_proxys_own_answer_is_not_taken_for_ours_nor_retried(connect, proxy, status, error):
    envelope = (client := connect(proxy.url)).put(b"<html>")
    for call in (lambda: client.get(envelope), lambda: client.put(b"x"), lambda: client.details(envelope)):
        proxy.reset()
        proxy.faults.append(("answer", status, {"Location": proxy.url}))
        with pytest.raises(error):
            call()
        assert len(proxy.requests) == 1


@pytest.mark.parametrize("size", [1, 64 * MIB])
def test_a_silent_server_times_out(connect, proxy, size):
    proxy.faults.append(("stall",))
    with pytest.raises(UnavailableError):
        connect(proxy.url, timeout=0.2, retries=0).put(bytes(size))


def test_a_server_that_falls_silent_in_a_reply_times_out(connect, proxy):
    envelope = connect(proxy.url).put(bytes(3 * MIB))
    proxy.faults.append(("stall download", 0))
    with pytest.raises(UnavailableError, match="timed out"):
        connect(proxy.url, timeout=1, retries=0).get(envelope)


def test_a_closed_port_is_an_outage_that_names_the_address(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=url):
            connect(url, retries=0).put(b"x")


@pytest.mark.parametrize(
    "url", ["127.0.0.1:1", "ftp://127.0.0.1", "http://", "http://me:secret@127.0.0.1", "http://127.0.0.1:port"]
)
def test_a_bad_url_is_refused_without_echoing_it(connect, url):
    with pytest.raises(ConfigurationError, match="URL") as refusal:
        connect(url).put(b"x")
    assert "secret" not in str(refusal.value)


def test_a_key_read_with_its_line_ending_works(connect, shared_service):
    assert connect(key=shared_service.key + "\r\n").put(b"x").payload.size == 1


def test_the_local_key_is_found_and_goes_to_that_service_only(shared_service, proxy, monkeypatch):
    monkeypatch.setenv("COATCHECK_DATA_DIR", str(shared_service.data_dir))
    assert Client().put(b"x").tenant == "default"
    with pytest.raises(UnauthenticatedError, match="COATCHECK_KEY"):
        Client(proxy.url).put(b"x")
    assert proxy.requests == []


def test_a_client_neither_shows_nor_pickles_its_key(cc, shared_service):
    assert shared_service.key not in repr(cc)
    with pytest.raises(TypeError, match="API key"):
        pickle.dumps(cc)


def round_trips(client, count=40):
    contents = [os.urandom(1000 * n) for n in range(count)]
    return [client.get(client.put(content)) for content in contents] == contents


def test_one_client_serves_many_threads(cc):
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(round_trips, [cc] * 12, [10] * 12))


def test_a_client_works_on_both_sides_of_a_fork(cc):
    cc.put(b"opens a connection")
    children = []
    for _ in range(3):
        if not (child := os.fork()):
            try:
                os._exit(0 if round_trips(cc) and all(cc.put_many([b"a", b"b"])) else 1)
            finally:
                os._exit(2)
        children.append(child)
    assert round_trips(cc)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]


def test_the_blocking_client_works_inside_an_event_loop(cc):
    async def notebook_cell():
        return round_trips(cc, 3)

    assert asyncio.run(notebook_cell())


def test_an_async_client_works_in_one_loop_after_another(shared_service):
    client = shared_service.client(AsyncClient)

    async def many():
        async with client:
            envelopes = await asyncio.gather(*(client.put(b"%d" % n) for n in range(50)))
            return await asyncio.gather(*map(client.get, envelopes))

    assert asyncio.run(many()) == asyncio.run(many()) == [b"%d" % n for n in range(50)]
