"""A source that is used up must not be stored as an empty payload."""

import asyncio
import gzip
import io
import os
import tempfile

import anyio
import pytest
import urllib3

from coatcheck import AsyncClient, InvalidRequestError, UnavailableError
from coatcheck.units import MIB


@pytest.mark.parametrize(
    "opener", [io.BytesIO, tempfile.TemporaryFile, tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile]
)
def test_a_file_that_was_not_rewound_is_refused_and_an_empty_one_is_stored(client, opener):
    with opener() as file:
        assert client.put(file).payload.size == 0
        file.write(b"not flushed")
        with pytest.raises(InvalidRequestError, match=r"at byte 11.*rewind it with seek\(0\)"):
            client.put(file)
        file.seek(0)
        assert client.get(client.put(file)) == b"not flushed"
        with pytest.raises(InvalidRequestError, match="rewind"):
            client.put(file)


@pytest.mark.parametrize(
    "opener",
    [
        io.BytesIO,
        lambda content: gzip.open(io.BytesIO(gzip.compress(content))),  # noqa: SIM115
        lambda content: urllib3.HTTPResponse(io.BytesIO(content), preload_content=False),
    ],
    ids=["plain", "gzip", "response"],
)
def test_a_file_is_read_from_where_it_stands_and_refused_at_its_end(client, opener):
    file = opener(b"%PDF-1.7")
    assert file.read(4) == b"%PDF"
    assert client.get(client.put(file)) == b"-1.7"
    with pytest.raises(InvalidRequestError, match="at byte 8"):
        client.put(file)


@pytest.mark.parametrize(("mode", "cause"), [("wb", "only for writing"), ("w+", "binary mode")])
@pytest.mark.parametrize("content", ["", "secret"])
def test_a_file_in_the_wrong_mode_is_refused(client, mode, cause, content):
    with tempfile.NamedTemporaryFile(mode) as file:
        file.write(content.encode() if "b" in mode else content)
        file.seek(0)
        with pytest.raises(InvalidRequestError, match=cause):
            client.put(file)


def test_a_generator_that_is_used_up_is_refused(client):
    spent = (each for each in [b"a"])
    assert list(spent) == [b"a"]
    for call in (client.put, client.put_many, lambda envelopes: client.put_record("output", "key", envelopes)):
        with pytest.raises(InvalidRequestError, match="already been read"):
            call(spent)
    assert client.list_payloads().items == []
    assert client.put(iter([])).payload.size == 0


def test_a_stream_is_not_stored_as_the_rest_that_a_failed_put_left(connect, proxy):
    class Stream:
        read = io.BytesIO(bytes(40 * MIB)).read

    proxy.faults.append(("cut upload",))
    client, stream = connect(proxy.url), Stream()
    with pytest.raises(UnavailableError):
        client.put(stream)
    with pytest.raises(InvalidRequestError, match="already been read"):
        client.put(stream)


def test_a_non_blocking_pipe_is_not_stored_as_what_has_arrived_so_far(client):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    with open(reader, "rb") as source, open(writer, "wb", buffering=0) as feeding:
        feeding.write(b"the first half")
        with pytest.raises(InvalidRequestError, match="non-blocking"):
            client.put(source)


def test_an_async_file_or_generator_that_was_read_is_refused(shared_service, tmp_path):
    async def chunks():
        yield b"a"

    async def attempts():
        async with shared_service.client(AsyncClient) as client, await anyio.open_file(tmp_path / "f", "w+b") as file:
            assert (await client.put(file)).payload.size == 0
            await file.write(b"written")
            assert [chunk async for chunk in generator] == [b"a"]
            for source, cause in ((file, "rewind"), (generator, "already been read")):
                with pytest.raises(InvalidRequestError, match=cause):
                    await client.put(source)

    generator = chunks()
    asyncio.run(attempts())


def test_one_file_is_not_taken_for_a_batch_of_its_lines(client):
    with pytest.raises(InvalidRequestError, match="not one BytesIO"):
        client.put_many(io.BytesIO(b"one\ntwo\n"))
