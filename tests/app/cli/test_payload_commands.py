import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest
import urllib3

from coatcheck import Envelope, __version__
from coatcheck.units import MIB
from tests.app.forwarded import forwarded
from tests.support.inspecting import blob_file, fate, flip_byte, minutes_until
from tests.support.service_process import COATCHECK

CONTENT = b"\r\n\0\xff" + os.urandom(3 * MIB)


def test_a_file_goes_in_and_comes_out_to_a_file(cli, tmp_path, tenant):
    (tmp_path / "scan 1.pdf").write_bytes(CONTENT)
    (tmp_path / "envelope.json").write_bytes(cli("put", "scan 1.pdf", "--tenant", tenant))
    assert cli.json("get", "envelope.json", "-o", "copy") == {"path": "copy", "size": len(CONTENT)}
    assert (tmp_path / "copy").read_bytes() == CONTENT


@pytest.mark.parametrize("content", [b"", CONTENT], ids=["empty", "binary"])
def test_a_pipe_goes_in_and_comes_out_to_a_pipe(cli, content):
    assert cli("get", input=cli("put", input=content)) == content


def test_puts_options_reach_the_envelope_and_the_holds(cli, service, cc, tenant):
    control = {"pipeline": {"id": "ingest"}, "execution": {"id": "run-1", "step_id": "ocr"}, "item": {"id": "p3"}}
    options = f"--tenant {tenant} --ttl 2h --hold a --hold b --consumer index --content-type text/csv".split()
    envelope = Envelope.parse(cli("put", *options, "--control", json.dumps(control), "--routing", '{"to": "me"}'))
    assert (envelope.payload.content_type, envelope.routing, envelope.tenant) == ("text/csv", {"to": "me"}, tenant)
    details = cc.details(envelope)
    assert {hold.name for hold in details.holds} == {"a", "b", "ingest/run-1/ocr/p3/index"}
    assert minutes_until(service, details.expires_at) == 120


@pytest.mark.parametrize("redirected", ["ascii", "utf-8-sig", "utf-16"])
def test_json_output_is_ascii_and_reads_back_as_powershell_saves_it(cli, tenant, redirected):
    routing, on_windows = {"to": "Zoë 東京 🧥"}, {"PYTHONIOENCODING": "cp1252"}
    options = ["--tenant", tenant, "--hold", "東京", "--routing", json.dumps(routing, ensure_ascii=False)]
    message = cli("put", *options, input=b"content", env=on_windows).decode("ascii").encode(redirected)
    assert cli("get", input=message) == b"content"
    assert json.loads(cli("inspect", "--json", input=message).decode("ascii"))["routing"] == routing
    assert json.loads(cli("ls", "東京", "--json", "--tenant", tenant).decode("ascii"))["name"] == "東京"


def test_a_name_that_the_outputs_encoding_lacks_is_escaped(cli, cc, tenant):
    cc.put(b"x", hold="東京")
    assert rb"\u6771\u4eac" in cli("ls", "--holds", "--tenant", tenant, env={"PYTHONIOENCODING": "cp1252"})


def test_put_refuses_standard_input_that_is_used_up(service, cc, tenant, tmp_path):
    (path := tmp_path / "table").write_bytes(b"header\nrow\n")
    with path.open("rb", buffering=0) as file:
        file.read()
        assert b"at byte 11" in service.cli("put", "--tenant", tenant, stdin=file, check=False).stderr
    assert cc.list_payloads().items == []


def test_erasing_a_mistyped_tenant_fails_and_erasing_one_again_does_not(cli, cc, tenant):
    cc.put(b"x")
    assert "never stored" in cli.failure("erase", "--whole-tenant", f"{tenant}x")
    assert [cli.json("erase", "--whole-tenant", tenant)["erased"] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("stored", [False, True])
def test_commands_follow_a_forwarded_envelope(cli, cc, stored):
    inner = cc.put(b"%PDF", content_type="application/pdf")
    message = forwarded(inner, cc if stored else None).to_json()
    assert cli("get", input=message) == b"%PDF"
    assert urllib3.request("GET", cli("sign", input=message).decode().strip()).data == b"%PDF"
    shown = cli("inspect", input=message).decode()
    assert shown.startswith("HELD")
    assert f"{inner.payload.digest} is held" in shown
    assert stored or "application/pdf" in shown.partition("What it forwards")[2]
    assert cli.json("erase", "-", input=message)["erased"] == 1 + stored
    assert (fate(cc, inner), cli.json("inspect", input=message)["verdict"]) == ("erased", "gone")


def test_get_gives_one_field(cli, cc):
    message = cc.wrap({"id": 7, "pdf": CONTENT}).to_json()
    assert cli("get", "--field", "/pdf", input=message) == CONTENT


def test_a_damaged_payload_fails_and_leaves_the_output_file_as_it_was(cli, service, cc, tmp_path):
    flip_byte(blob_file(service, envelope := cc.put(CONTENT)), len(CONTENT) - 1)
    (output := tmp_path / "output").write_bytes(b"earlier")
    assert "corrupt" in cli.failure("get", "-o", output, input=envelope.to_json())
    assert (list(tmp_path.iterdir()), output.read_bytes()) == ([output], b"earlier")


def test_inspect_shows_the_envelope_and_its_holds(cli, cc):
    envelope = cc.put(b"looked at", hold="case-7", ttl="1d", routing={"note": "\x1b[2J"})
    shown = cli.json("inspect", input=envelope.to_json())
    assert shown["payload"] == envelope.to_dict()["payload"]
    assert [hold["name"] for hold in shown["stored"][envelope.payload.digest]["holds"]] == ["case-7"]
    text = cli("inspect", input=envelope.to_json())
    assert b"case-7: until" in text
    assert b"\x1b" not in text


def test_sign_prints_a_url_that_needs_no_key(cli, cc):
    url = cli("sign", input=cc.put(b"signed").to_json()).decode().strip()
    assert urllib3.request("GET", url).data == b"signed"


def test_erase_takes_a_payload_and_inspect_shows_its_tombstone(cli, cc, tenant):
    erased, other = cc.put(b"erased"), cc.put(b"other")
    assert cli.json("erase", "-", input=erased.to_json()) == {"erased": 1, "locked": 0, "pending": 0}
    assert cli.json("inspect", erased.payload.digest, "--tenant", tenant)["tombstone"]["reason"] == "erased"
    assert fate(cc, other) == "held"


def test_erasing_a_tenant_fails_if_a_locked_payload_stays(cli, cc, tenant):
    envelopes = [cc.put(b"plain"), cc.put(b"evidence", hold="court", ttl="1d", locked=True)]
    assert "locked: 1 payloads stay" in cli.failure("erase", "--whole-tenant", tenant)
    assert [fate(cc, each) for each in envelopes] == ["erased", "held"]


def test_a_terminal_gets_a_progress_bar_and_the_output_stays_clean(service, tmp_path):
    def on_a_terminal(*arguments):
        screen, terminal = pty.openpty()
        env, shown = service.env | {"TERM": "xterm", "COLUMNS": "100"}, b""
        with (tmp_path / arguments[0]).open("wb") as output, open(screen, "rb", buffering=0) as reader:
            process = subprocess.Popen([COATCHECK, *arguments], env=env, cwd=tmp_path, stdout=output, stderr=terminal)
            os.close(terminal)
            with suppress(OSError):  # which is how Linux ends a terminal
                while chunk := reader.read(65_536):
                    shown += chunk
        assert process.wait() == 0
        return shown

    (tmp_path / "file").write_bytes(CONTENT)
    assert b"3.0/3.0 MiB" in on_a_terminal("put", "file")
    assert b"3.0/3.0 MiB" in on_a_terminal("get", "put")
    assert (tmp_path / "get").read_bytes() == CONTENT


def test_put_loads_no_other_group_of_commands(cli):
    imports = cli.run("put", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.decode().split()
    loaded = {name.rpartition(".")[2] for name in imports if name.startswith("coatcheck_app.cli.")}
    assert loaded == {"payloads", "options", "output", "confirmation"}


def test_the_version_is_printed(cli):
    assert cli("--version").decode().strip() == __version__


@pytest.mark.parametrize(
    ("arguments", "given", "status", "cause"),
    [
        ("put missing.bin", b"", 1, "missing.bin: No such file"),
        ("put .", b"", 1, "directory"),
        ("put --ttl soon", b"x", 1, "soon"),
        ("put --control {", b"x", 1, "--control is not JSON"),
        ("put --tll 1h", b"x", 2, "--tll"),
        ("get", b'{"some": "message"}', 1, "not-an-envelope"),
        ("get", b'{"coatcheck": "v9"}', 1, "v9"),
        ("inspect sha256:12", b"", 1, "not a digest"),
        ("get -o out/", b'{"coatcheck": "v1", "payload": {"kind": "json", "data": 1}}', 1, "folder"),
        ("erase --whole-tenant one --tenant another", b"", 1, "no other tenant"),
        ("keys create --tenant a --scope read --name \udcff", b"", 1, "name: "),
        ("keys revoke \udcff", b"", 1, "there is no key"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(cli, arguments, given, status, cause):
    assert cause in cli.failure(*arguments.split(), input=given, status=status)


def test_a_wrong_key_is_one_line_that_does_not_show_it(cli):
    line = cli.failure("put", env={"COATCHECK_KEY": "cck_wrong"})
    assert "unauthenticated" in line
    assert "cck_wrong" not in line


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("command", ["put", "get", "inspect"])
def test_output_that_cannot_be_written_is_a_failure_of_one_line(service, cc, command):
    env = {name: value for name, value in service.env.items() if name != "PYTHONUNBUFFERED"}
    with open("/dev/full", "wb") as full:
        given = cc.put(b"small").to_json()
        result = subprocess.run([COATCHECK, command], input=given, env=env, stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"coatcheck: [Errno 28] No space left on device\n")


@pytest.mark.parametrize(("closing", "stream"), [(">&-", b"output"), ("<&-", b"input")])
def test_put_stores_nothing_if_a_stream_is_closed(service, cc, tenant, closing, stream):
    closed = ["sh", "-c", f'"$0" put --tenant "$1" {closing}', COATCHECK, tenant]
    result = subprocess.run(closed, input=b"only copy", env=service.env, capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"coatcheck: standard %b is closed\n" % stream)
    assert cc.usage().payloads == 0
