import json
import os
import subprocess
from pathlib import Path

from tests.support.inspecting import HOUR
from tests.support.service_process import COATCHECK

UNKNOWN = "sha256:" + "0" * 64


def test_inspect_leads_with_what_became_of_the_payload_in_a_queues_message(cli, service, cc):
    envelope = cc.put(b"paged about", hold="run-4/ocr", ttl="1d")
    notification = json.dumps({"Type": "Notification", "Message": envelope.to_json().decode()})
    reply = json.dumps({"Messages": [{"Body": notification}]}, indent=4).encode()
    assert cli("inspect", input=reply).startswith(b"HELD: the payload is kept until 20")
    cc.release(envelope, "run-4/ocr")
    service.advance(HOUR)
    assert cli("inspect", input=reply).startswith(b"GONE: its last hold, run-4/ocr, was released")
    assert cli.json("inspect", input=cc.wrap("tiny").to_json())["verdict"] == "inline"


def test_a_reference_that_is_unknown_or_gone_does_not_hide_the_others(cli, cc):
    document = cc.wrap({name: os.urandom(9000) for name in "abc"}, budget=4096).to_dict()
    fields = document["payload"]["fields"]
    fields["/a"]["digest"] = UNKNOWN
    cc.erase(fields["/b"]["digest"])
    text = cli("inspect", input=(message := json.dumps(document).encode())).decode()
    assert text.startswith("INCOMPLETE: of its 3 payloads, 1 gone, 1 held, 1 unknown.")
    for pointer, fate in zip(fields, ("unknown", "gone", "held"), strict=True):
        assert f"{fields[pointer]['digest']} is {fate}" in text
    assert cli.json("inspect", input=message)["stored"][UNKNOWN] is None


def test_inspect_finds_a_loss_behind_a_stored_payload(cli, cc):
    message = cc.wrap([cc.put(os.urandom(20)) for _ in range(40)], budget=2048)
    assert message.payload.encoding == "payload"
    cc.erase(next(each.digest for each in cc.references(message) if each.digest != message.payload.digest))
    assert cli("inspect", input=message.to_json()).startswith(b"INCOMPLETE: of its 41 payloads, 1 gone, 40 held.")


def test_inspect_does_not_call_an_envelope_held_that_get_refuses(cli, cc):
    (document := cc.put(b"four").to_dict())["payload"]["size"] = 5
    assert cli("inspect", input=json.dumps(document).encode()).startswith(b"UNREADABLE: the envelope says 5 bytes")


def test_get_takes_a_queues_whole_message(cli, cc):
    assert cli("get", input=json.dumps({"Body": cc.put(b"inside").to_json().decode()}).encode()) == b"inside"


def test_ls_lists_payloads_and_pages_through_holds_by_prefix(cli, cc, tenant):
    names = [f"run-4/{number:04}" for number in range(1024)]
    envelope = cc.put(b"listed", hold="run-42", ttl="never")
    for start in range(0, len(names), 32):
        cc.hold(envelope, names[start : start + 32])

    def ls(*arguments):
        return cli("ls", "--tenant", tenant, *arguments).decode().splitlines()

    assert [line.split() for line in ls()] == [[envelope.payload.digest, "6", "B", "for", "ever"]]
    assert [json.loads(line)["name"] for line in ls("run-4", "--json")] == names
    assert [line.split()[1] for line in ls("--holds", "--limit", 2)] == names[:2]


def test_stats_sums_up_a_tenant(cli, cc, tenant):
    for _ in range(3):
        cc.put(bytes(2048))
    text = cli("stats", "--tenant", tenant).decode()
    assert text.startswith("Stored: 1 payload, 2.0 KiB")
    assert "Saved by deduplication: 4.0 KiB, in 2 check-ins" in text
    assert cli.json("stats", "--tenant", tenant)["tenants"][0]["bytes"] == 2048


def test_bash_completes_commands_and_options(service, tmp_path):
    script = """
        eval "$(coatcheck --show-completion)"
        completer=$(complete -p coatcheck | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        tab() { COMP_WORDS=(coatcheck "$@") COMP_CWORD=$#; $completer coatcheck; echo "${COMPREPLY[*]}"; }
        tab ins
        tab keys re
        tab put --sk
        tab inspect env
    """
    env = service.env | {"PATH": f"{Path(COATCHECK).parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    result = subprocess.run(["bash", "--norc", "-c", script], env=env, capture_output=True, text=True)
    # For a file it offers nothing, which leaves the names to bash.
    assert (result.stdout.splitlines(), result.stderr) == (["inspect", "revoke", "--skip-existing", ""], "")
