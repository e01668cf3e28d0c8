import io
import os
import stat
import zipfile

import pandas
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from coatcheck import Client, CorruptError, GoneError, UnavailableError, UnknownPayloadError
from coatcheck.errors import InvalidRequestError, UnexpectedReplyError
from coatcheck.units import MIB

LARGE = os.urandom(5 * MIB + 17)


def edited(envelope, **changes):
    document = envelope.to_dict()
    document["payload"].update(changes)
    return document


def test_a_download_resumes_after_each_cut(connect, proxy, tmp_path):
    envelope = (client := connect(proxy.url, retries=1)).put(LARGE)
    proxy.faults.extend([("cut download", MIB + 5)] * 4)
    client.download(envelope, tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == LARGE
    starts = [int(headers.get("Range", "bytes=0-")[6:].partition("-")[0]) for _, _, headers in proxy.requests[1:]]
    assert starts == sorted(set(starts))


@pytest.mark.parametrize(
    ("faults", "error"),
    [
        ([("flip download",)], CorruptError),
        ([("cut download", 2 * MIB), *[("answer", 503, {})] * 2], UnavailableError),
        ([("cut download", 2 * MIB), ("drop range",)], UnexpectedReplyError),
    ],
)
def test_a_failed_download_leaves_the_old_file_and_nothing_else(connect, proxy, tmp_path, faults, error):
    envelope = (client := connect(proxy.url, retries=1)).put(LARGE)
    (tmp_path / "out").write_bytes(b"old")
    proxy.faults.extend(faults)
    with pytest.raises(error):
        client.download(envelope, tmp_path / "out")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"old"}


def test_a_download_keeps_a_private_file_private_and_follows_a_link(client, tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (tmp_path / "link").symlink_to(target)
    client.download(client.put(b"secret"), tmp_path / "link")
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"secret", 0o600)


def test_a_download_writes_into_a_pipe_and_does_not_replace_it(client, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        client.download(client.put(b"through"), pipe)
        assert (reader.read(), pipe.is_fifo()) == (b"through", True)


@pytest.mark.parametrize("content", [b"small", LARGE], ids=["small", "large"])
def test_bytes_that_change_on_the_way_are_never_returned(connect, proxy, content):
    envelope = (client := connect(proxy.url)).put(content)
    for read in (lambda: client.get(envelope), lambda: client.open(envelope).read()):
        proxy.faults.append(("flip download",))
        with pytest.raises(CorruptError):
            read()


def test_damage_deep_in_a_stored_blob_is_corruption_and_not_an_outage(client, shared_service):
    before = set(shared_service.blob_files())
    envelope = client.put(LARGE)
    (blob,) = set(shared_service.blob_files()) - before
    blob.write_bytes(LARGE[: 3 * MIB] + bytes(len(LARGE) - 3 * MIB))
    with pytest.raises(CorruptError):
        client.get(envelope)


@pytest.mark.parametrize("size", [0, 4, 2**50])
def test_an_envelope_with_the_wrong_size_is_refused(client, size):
    with pytest.raises(CorruptError, match="envelope says"):
        client.get(edited(client.put(b"hello"), size=size))


def test_gone_and_unknown_are_told_apart_in_a_batch(client):
    kept, erased = client.put(b"kept"), client.put(b"erased")
    client.erase(erased)
    results = client.get_many([kept, erased, edited(kept, digest="sha256:" + "0" * 64), kept.to_json()])
    assert [type(result.error) for result in results] == [type(None), GoneError, UnknownPayloadError, type(None)]
    assert (results[1].error.reason, results[3].value) == ("erased", b"kept")


def test_opening_a_payload_that_is_gone_fails_at_once(client):
    client.erase(envelope := client.put(b""))
    with pytest.raises(GoneError):
        client.open(envelope)


@settings(max_examples=15, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(moves=st.lists(st.tuples(st.integers(0, len(LARGE) + 9), st.integers(-1, 2 * MIB)), max_size=6))
def test_an_open_payload_seeks_and_reads_like_a_file(client, moves):
    file, model = client.open(client.put(LARGE, skip_existing=True)), io.BytesIO(LARGE)
    for offset, size in moves:
        assert file.seek(offset - len(LARGE), os.SEEK_END) == model.seek(offset)
        assert (file.read(size) == model.read(size), file.tell()) == (True, model.tell())


def test_zipfile_reads_one_member_without_fetching_the_rest(shared_service, proxy):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writing:
        writing.writestr("large", LARGE * 2)
        writing.writestr("small", "needle")
    cc = Client(proxy.url, key=shared_service.key)
    with cc.open(cc.put(archive.getvalue())) as file, zipfile.ZipFile(file) as reading:
        assert reading.read("small") == b"needle"
    assert proxy.downloaded < MIB


def test_pandas_and_pyarrow_read_an_open_payload(cc):
    frame = pandas.DataFrame({"n": range(200_000), "word": ["a", "b"] * 100_000})
    parquet, csv = cc.put(frame.to_parquet()), cc.put(frame.to_csv(index=False))
    assert pandas.read_parquet(cc.open(parquet)).equals(frame)
    assert pandas.read_csv(cc.open(csv)).equals(frame)
    assert pyarrow.parquet.read_table(cc.open(parquet), columns=["n"]).num_rows == len(frame)


def test_a_download_to_an_open_file_is_flushed(client, tmp_path):
    with (path := tmp_path / "copy").open("wb") as file:
        client.download(client.put(b"small"), file)
        assert path.read_bytes() == b"small"


def test_a_download_to_a_folders_name_is_refused(client, tmp_path):
    with pytest.raises(InvalidRequestError, match="folder"):
        client.download(client.put(b"x"), f"{tmp_path}/reports/")
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_servers_reply_is_not_quoted_as_it_may_echo_the_payload(watched, proxy):
    for call in (lambda: watched.put(b"x"), watched.usage):
        proxy.faults.append(("answer", 200, {}))
        with pytest.raises(UnexpectedReplyError) as refusal:
            call()
        assert "html" not in str(refusal.value)
