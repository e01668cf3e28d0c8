import json
import os
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from coatcheck import Envelope
from coatcheck.names import digest_of, repr_digest
from coatcheck.units import MIB
from tests.support.inspecting import blob_file, flip_byte, minutes_until, wait_until
from tests.support.raw_http import problem, reply_on

PATH = "/v1/payloads"
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
FILE_PART = b'--edge\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\n'
DAMAGES = {
    "flipped": lambda path: flip_byte(path, -1),
    "cut": lambda path: os.truncate(path, 3),
    "missing": os.unlink,
}


@pytest.fixture
def leaves_nothing(service, cc):
    before = service.blob_files()
    yield
    assert cc.usage().payloads == 0
    wait_until(lambda: service.blob_files() == before)


def pieces(content, size=70_001):
    return (content[start : start + size] for start in range(0, len(content), size))


@pytest.mark.parametrize("size", [0, 1, MIB - 1, MIB, MIB + 1, 2 * MIB, 9 * MIB + 7])
@pytest.mark.parametrize(("method", "framing"), [("POST", bytes), ("PUT", pieces)], ids=["sized", "chunked"])
def test_a_body_comes_back_byte_for_byte_and_lies_on_disk_as_it_is(service, http, size, method, framing):
    content = os.urandom(size)
    reply = http(method, PATH, framing(content))
    envelope = Envelope.parse(reply.data)
    assert (reply.status, envelope.payload.digest, envelope.payload.size) == (201, digest_of(content), size)
    assert http("POST", "/v1/resolve", reply.data).data == content
    assert blob_file(service, envelope).read_bytes()[:size] == content


def test_the_envelope_has_the_requests_own_control_routing_and_type(http, tenant):
    headers = {
        "Coatcheck-Control": '{"item": {"id": "é"}}'.encode().decode("latin-1"),
        "Coatcheck-Routing": '{"agent": "a-7"}',
        "Content-Type": "application/json",
    }
    http("POST", PATH, b"[]", {"Content-Type": "image/png"})
    assert http("POST", PATH, b"[]", headers, schema_hint="Page/2").json() == {
        "coatcheck": "v1",
        "control": {"pipeline": {"tenant": tenant}, "item": {"id": "é"}},
        "routing": {"agent": "a-7"},
        "payload": {
            "kind": "ref",
            "encoding": "json",
            "content_type": "application/json",
            "schema_hint": "Page/2",
            "digest": digest_of(b"[]"),
            "size": 2,
        },
    }


@pytest.mark.parametrize(
    ("ttl", "minutes"), [(None, 30 * 1440), ("600", 10), ("15m", 15), ("12h", 720), ("P1DT1H", 1500)]
)
def test_a_check_in_tells_its_expiry(service, http, ttl, minutes):
    expires = http("POST", PATH, b"x", ttl=ttl).headers["Coatcheck-Expires"]
    assert minutes_until(service, datetime.fromisoformat(expires)) == minutes


@pytest.mark.parametrize("size", [10, 2 * MIB + 1])
def test_equal_bytes_sent_at_once_and_again_are_one_payload(service, cc, size):
    content = os.urandom(size)
    with ThreadPoolExecutor(6) as senders:
        (envelope,) = {each.to_json() for each in senders.map(cc.put, [content] * 6)}
    kept, before = blob_file(service, Envelope.parse(envelope)), service.blob_files()
    assert blob_file(service, cc.put(content)) == kept
    assert service.blob_files() == before
    assert (cc.usage().payloads, cc.usage().bytes) == (1, size)
    assert cc.get(envelope) == content


@pytest.mark.parametrize("size", [10, 2 * MIB + 1])
@pytest.mark.parametrize("damage", DAMAGES)
def test_checking_in_again_repairs_a_blob_under_a_new_key(service, cc, size, damage):
    envelope = cc.put(content := os.urandom(size), hold="kept")
    DAMAGES[damage](damaged := blob_file(service, envelope))
    cc.put(content)
    assert blob_file(service, envelope) != damaged
    assert cc.get(envelope) == content
    assert ([hold.name for hold in cc.details(envelope).holds], cc.usage().bytes) == (["kept"], size)


def test_known_bytes_are_checked_in_without_being_sent(cc, http):
    envelope = cc.put(b"known", ttl="1h")
    reply = http("POST", f"{PATH}/{envelope.payload.digest}/check-in", hold="later")
    assert (reply.status, reply.data) == (201, envelope.to_json())
    assert [hold.name for hold in cc.details(envelope).holds] == ["later"]


def test_a_check_in_without_bytes_is_refused_unless_they_are_held_and_intact(service, cc, http):
    expired, damaged = cc.put(b"expired", ttl="1m"), cc.put(b"damaged")
    flip_byte(blob_file(service, damaged), 0)
    service.advance(61)
    digests = [digest_of(b"unknown"), expired.payload.digest, damaged.payload.digest]
    assert [problem(http("POST", f"{PATH}/{digest}/check-in")) for digest in digests] == [
        (404, "unknown-payload"),
        (410, "gone"),
        (500, "corrupt"),
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        "-T data",
        "-T -",
        "-F file=@data",
        "-F file=@-",
        "--data-binary @data",
        "--data-binary @-",
        "--http2 --data-binary @data",
        "--http2 -T -",
        "--http2-prior-knowledge -T data",
        "--http2-prior-knowledge -T -",
        "--http1.0 -T data",
    ],
)
def test_curl_stores_exactly_the_file(http, cc, tmp_path, arguments):
    (tmp_path / "data").write_bytes(content := b"\r\n--" + os.urandom(2 * MIB) + b"\r\n")
    command = ["curl", "-fsS", "--noproxy", "*", "--oauth2-bearer", http.key, *arguments.split()]
    printed = subprocess.check_output([*command, http.url + http.target(PATH)], input=content, cwd=tmp_path)
    assert json.loads(printed)["payload"]["content_type"] == "application/octet-stream"
    assert cc.get(printed) == content


@pytest.mark.parametrize("content", [b"", b"\r\n--edg\r\n--edgy"])
def test_a_form_that_arrives_bytewise_gives_its_file(http, cc, content):
    assert cc.get(http("POST", PATH, pieces(FILE_PART + content + b"\r\n--edge--\r\n", 1), FORM).data) == content


@pytest.mark.usefixtures("leaves_nothing")
class TestARefusedCheckInLeavesNothing:
    @pytest.mark.parametrize("size", [5, 3 * MIB])
    @pytest.mark.parametrize("header", ["Repr-Digest", "Content-Digest"])
    def test_a_body_that_differs_from_its_stated_digest(self, http, size, header):
        reply = http("POST", PATH, bytes(size), {header: repr_digest(digest_of(b"other"))})
        assert problem(reply) == (400, "digest-mismatch")

    @pytest.mark.parametrize(
        ("headers", "query", "status", "cause"),
        [
            ({}, {"ttl": "soon"}, 400, "'soon' is not a duration"),
            ({}, {"ttl": ""}, 400, "not a duration"),
            ({}, {"ttl": "0"}, 400, "at least 1 second"),
            ({}, {"ttl": "9999999d"}, 400, "100 years"),
            ({}, {"ttl": "never"}, 400, "named hold"),
            ({}, {"tll": "90d"}, 400, "tll"),
            ({}, {"hold": "a//b"}, 400, "not a hold name"),
            ({}, {"hold": "a\0"}, 400, "not a hold name"),
            ({}, {"hold": b"caf\xe9"}, 400, "UTF-8"),
            ({}, {"hold": "a", "locked": "true", "ttl": "never"}, 400, "finite"),
            ({}, {"consumer": "a"}, 400, "item.id"),
            ({}, {"encoding": "pickle"}, 400, "encoding"),
            ({}, {"tenant": "a/b"}, 400, "not a tenant"),
            ({"Coatcheck-Control": "{"}, {}, 400, "Coatcheck-Control is not JSON"),
            ({"Coatcheck-Control": '{"item": {"idd": "1"}}'}, {}, 400, "item.idd"),
            ({"Coatcheck-Control": '{"item": {"id": "\\ud800"}}'}, {}, 400, "item.id"),
            ({"Coatcheck-Control": '{"pipeline": {"tenant": "other"}}'}, {}, 403, "'other'"),
            ({"Coatcheck-Routing": '{"a": 1}'}, {}, 400, "routing.a"),
            ({"Repr-Digest": "md5=:AAAA:"}, {}, 400, "SHA-256"),
            ({"Content-Type": "caf\xe9"}, {}, 400, "content_type"),
            ({"Content-Encoding": "gzip"}, {}, 415, "gzip"),
            ({"Transfer-Encoding": "gzip, chunked"}, {}, 415, "gzip"),
            ({"Content-Range": "bytes 4-7/8"}, {}, 400, "Content-Range"),
            ({"Content-Type": "multipart/form-data"}, {}, 415, "boundary"),
        ],
    )
    def test_a_bad_parameter_or_header(self, http, headers, query, status, cause):
        reply = http("POST", PATH, b"body", headers, **query)
        assert problem(reply)[0] == status
        assert cause in reply.json()["detail"]

    @pytest.mark.parametrize(
        ("form", "cause"),
        [
            (FILE_PART + bytes(3 * MIB), "closing boundary"),
            (FILE_PART + bytes(3 * MIB) + b"\r\n" + FILE_PART + b"2\r\n--edge--\r\n", "one part"),
            (b'--edge\r\nContent-Disposition: form-data; name="f"\r\n\r\nf.pdf\r\n--edge--\r\n', "file=@PATH"),
            (b'--edge\r\nContent-Disposition: form-data; name="filename"\r\n\r\nf\r\n--edge--\r\n', "file=@PATH"),
            (b"--edge--\r\n", "no file"),
            (b"plain", "form"),
        ],
        ids=["cut", "two files", "text field", "text field called filename", "empty", "no form"],
    )
    def test_a_form_that_is_not_one_whole_file(self, http, form, cause):
        assert cause in http("POST", PATH, form, FORM).json()["detail"]

    @pytest.mark.parametrize("reset", [False, True], ids=["closed", "reset"])
    @pytest.mark.parametrize(
        ("headers", "lead", "tail"),
        [({"Content-Length": 9 * MIB}, b"", b""), ({"Transfer-Encoding": "chunked"}, b"300000\r\n", b"\r\n")],
        ids=["sized", "chunked"],
    )
    def test_a_body_that_is_cut(self, service, http, headers, lead, tail, reset):
        before = service.blob_files()
        with http.begin("POST", PATH, headers) as connection:
            connection.sendall(lead + bytes(3 * MIB) + tail)
            wait_until(lambda: service.blob_files() != before)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))

    @pytest.mark.parametrize("reason", [0, 8], ids=["no error", "cancel"])
    def test_an_http2_stream_of_unknown_length_that_is_reset(self, service, http, reason):
        def frame(kind, flags, stream, payload=b""):
            return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload

        def calls():
            lines = http("GET", "/metrics", tenant=None).data.decode().splitlines()
            return [line for line in lines if line.startswith('coatcheck_call_seconds_count{call="check_in"')]

        fields = {
            ":method": "POST",
            ":scheme": "http",
            ":authority": "localhost",
            ":path": http.target(PATH),
            "authorization": f"Bearer {http.key}",
        }
        head = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in fields.items())
        before = calls()
        with socket.create_connection(("127.0.0.1", service.port)) as connection:
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0))
            connection.sendall(frame(1, 4, 1, head.encode()) + frame(0, 0, 1, b"the first half"))
            assert http("GET", "/v1/usage").status == 200  # by now the stream has been taken up
            connection.sendall(frame(3, 0, 1, reason.to_bytes(4)))
            wait_until(lambda: calls() != before)

    def test_a_body_over_the_limit_is_refused_before_it_is_sent(self, http):
        with http.begin("POST", PATH, {"Content-Length": 101 << 30, "Expect": "100-continue"}) as connection:
            assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
            assert problem(reply_on(connection)) == (413, "too-large")

    def test_a_body_with_no_key_is_refused_before_it_ends(self, http):
        with http.using(None).begin("POST", PATH, {"Content-Length": 1 << 30}) as connection:
            assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 401"
            connection.sendall(bytes(MIB))  # a sender that has not looked yet is not cut off
            assert problem(reply_on(connection)) == (401, "unauthenticated")
