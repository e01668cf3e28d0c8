import array
import asyncio
import gzip
import io
import os
import subprocess

import pytest

from coatcheck import AsyncClient, CorruptError, DeniedError, InvalidRequestError, TooLargeError, UnavailableError
from coatcheck.names import digest_of
from coatcheck.units import MIB
from tests.support.service_process import ServiceProcess

LARGE = os.urandom(3 * MIB + 17)


def in_pieces(content, size=70_000):
    return (content[start : start + size] for start in range(0, len(content), size))


@pytest.mark.parametrize("size", [0, 1, MIB, MIB + 1, len(LARGE)])
@pytest.mark.parametrize("form", ["bytes", "path", "file", "iterator", "pipe", "gzip"])
def test_every_kind_of_source_gives_the_same_envelope(client, tmp_path, form, size):
    (path := tmp_path / "source").write_bytes(content := LARGE[:size])
    with path.open("rb") as file, subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        sources = {"bytes": content, "path": path, "file": file, "iterator": in_pieces(content), "pipe": cat.stdout}
        envelope = client.put(gzip.open(io.BytesIO(gzip.compress(content, 1))) if form == "gzip" else sources[form])  # noqa: SIM115
    assert (envelope.payload.digest, envelope.payload.size) == (digest_of(content), size)
    assert client.get(envelope) == content


def test_a_decompressing_file_over_a_pipe_is_stored_whole(client, tmp_path):
    (path := tmp_path / "source.gz").write_bytes(gzip.compress(LARGE, 1))
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat, gzip.open(cat.stdout) as file:
        assert client.get(client.put(file)) == LARGE


def test_a_view_of_wide_items_is_stored_as_all_its_bytes(client):
    numbers = array.array("d", range(300_000))
    assert client.get(client.put(memoryview(numbers))) == numbers.tobytes()


def test_a_generator_that_reuses_its_buffer_or_yields_nothing_loses_no_byte(client):
    def chunks():
        buffer = bytearray(3)
        for letter in b"abc":
            buffer[:] = bytes([letter]) * 3
            yield buffer
            yield b""

    assert client.get(client.put(chunks())) == b"aaabbbccc"


def test_an_async_generator_is_a_source(shared_service):
    async def chunks():
        for piece in in_pieces(LARGE):
            await asyncio.sleep(0)
            yield piece

    async def round_trip():
        async with shared_service.client(AsyncClient) as client:
            return await client.get(await client.put(chunks()))

    assert asyncio.run(round_trip()) == LARGE


def test_a_string_is_text_and_never_a_path(client):
    envelope = client.put("/etc/hostname ü")
    assert (envelope.payload.encoding, client.unwrap(envelope).value()) == ("text", "/etc/hostname ü")


def test_the_envelope_has_this_calls_own_description(client, tenant):
    client.put(b"{}", content_type="text/csv")
    envelope = client.put(
        b"{}", content_type="application/json", schema_hint="A/1", routing={"a": "b"}, control={"item": {"id": "i"}}
    )
    assert (envelope.payload.encoding, envelope.payload.schema_hint, envelope.routing) == ("json", "A/1", {"a": "b"})
    assert envelope.control.to_dict() == {"pipeline": {"tenant": tenant}, "item": {"id": "i"}}


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (io.StringIO("text"), {}, "binary mode"),
        ({"a": 1}, {}, "wrap"),
        (["text"], {}, "str, not bytes"),
        (b"x", {"ttl": "soon"}, "duration"),
        (b"x", {"ttl": "never"}, "named hold"),
        (b"x", {"hold": ""}, "hold name"),
        (b"x", {"consumers": ["a"]}, "item.id"),
        (b"x", {"control": {"item": {"colour": "red"}}}, "control.item.colour"),
        (b"x", {"content_type": "a\r\nb: c"}, "content_type"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(connect, proxy, source, options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        connect(proxy.url).put(source, **options)
    assert proxy.requests == []


def test_a_mistyped_option_is_not_ignored(client):
    with pytest.raises(TypeError, match="tll"):
        client.put(b"x", tll="90d")


@pytest.mark.parametrize("change", ["grow", "shrink", "overwrite"])
def test_a_file_that_changes_while_it_is_sent_is_refused(client, tmp_path, change):
    (path := tmp_path / "log").write_bytes(LARGE)
    os.utime(path, (0, 0))

    def meddle(_):
        with path.open("r+b") as file:
            file.write(b"new") if change == "overwrite" else file.truncate(len(LARGE) + (1 if change == "grow" else -1))

    with pytest.raises(InvalidRequestError, match="changed"):
        client.put(path, progress=meddle)
    assert client.list_payloads().items == []


def test_a_sources_own_error_is_raised_as_it_is_and_stores_nothing(client):
    def failing():
        yield from in_pieces(LARGE)
        raise OSError("the tape snapped")

    with pytest.raises(OSError, match="tape"):
        client.put(failing())
    assert client.list_payloads().items == []


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_cut_upload_of_a_file_is_sent_again_whole(connect, proxy, tmp_path, on_disk):
    (path := tmp_path / "file").write_bytes(LARGE)
    proxy.faults.append(("cut upload",))
    client = connect(proxy.url)
    assert client.get(client.put(path if on_disk else io.BytesIO(LARGE))) == LARGE
    assert [method for method, *_ in proxy.requests] == ["POST", "POST", "GET"]


def test_a_cut_upload_of_a_generator_fails_rather_than_store_its_rest(connect, proxy):
    proxy.faults.append(("cut upload",))
    with pytest.raises(UnavailableError):
        (client := connect(proxy.url)).put(in_pieces(LARGE * 4))
    assert client.list_payloads().items == []


def test_a_small_generator_is_sent_again_when_the_reply_is_lost(connect, proxy):
    proxy.faults.append(("lose reply",))
    assert (client := connect(proxy.url)).get(client.put(iter([b"a", b"b"]))) == b"ab"


@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
def test_bytes_that_change_on_the_way_get_no_envelope(connect, proxy, content):
    proxy.faults.append(("flip upload",))
    with pytest.raises(CorruptError):
        connect(proxy.url).put(content)


@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
def test_known_bytes_are_not_sent_again_on_request(connect, proxy, content):
    client = connect(proxy.url)
    first = client.put(io.BytesIO(content), skip_existing=True)
    assert proxy.uploaded == len(content)
    assert client.put(io.BytesIO(content), skip_existing=True, hold="kept") == first
    assert proxy.uploaded == len(content)
    assert [hold.name for hold in client.details(first).holds] == ["kept"]


def test_an_early_refusal_of_a_large_body_is_shown_as_such(connect, tmp_path):
    with ServiceProcess(tmp_path, max_payload_size="2MiB") as service:
        for source in (LARGE * 20, in_pieces(LARGE * 20)):
            with pytest.raises(TooLargeError):
                connect(service.url, key=service.key).put(source)
        with pytest.raises(DeniedError):
            connect(service.url, key="wrong").put(LARGE * 20)


def test_a_batch_has_a_result_for_each_item_in_order(client, tmp_path):
    results = client.put_many([b"a", tmp_path / "missing", *(str(n) for n in range(20))], hold="batch")
    assert [result.ok for result in results] == [True, False, *[True] * 20]
    with pytest.raises(FileNotFoundError):
        _ = results[1].value
    assert [client.get(result.value) for result in results[2:]] == [b"%d" % n for n in range(20)]
    assert len(client.list_holds(name="batch").items) == 21
