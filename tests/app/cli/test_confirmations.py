import pytest

from tests.support.inspecting import fate


@pytest.fixture
def commands(cc, tenant, tmp_path):
    """Each destructive command, what it must show, and whether it has been carried out."""
    envelope, _ = (cc.put(content, hold="runs/7") for content in (b"one", b"two"))
    (path := tmp_path / "envelope.json").write_bytes(envelope.to_json())
    key = cc.create_key(tenants=[tenant], scopes=["read"], name="the-reader")

    def is_erased():
        return fate(cc, envelope) == "erased"

    return {
        "tenant": (["erase", "--whole-tenant", tenant], "2 payloads", is_erased),
        "payload": (["erase", path], "runs/7", is_erased),
        "prefix": (
            ["release", "--prefix", "runs", "--tenant", tenant],
            "2 holds",
            lambda: cc.list_holds().items[0].released_at is not None,
        ),
        "key": (
            ["keys", "revoke", key.id],
            "the-reader",
            lambda: any(each.id == key.id and each.revoked_at for each in cc.list_keys(limit=1000).items),
        ),
    }


@pytest.mark.parametrize("name", ["tenant", "payload", "prefix", "key"])
def test_a_terminal_is_shown_what_would_go_and_asked(service, commands, name):
    command, shown, is_done = commands[name]
    declined = service.cli_at_terminal(*command, answer="")
    assert shown in declined.stderr.decode()
    assert (declined.returncode, is_done()) == (130, False)
    assert (service.cli_at_terminal(*command, answer="y").returncode, is_done()) == (0, True)


def test_yes_skips_the_question(service, commands):
    command, _, is_done = commands["tenant"]
    assert (service.cli_at_terminal(*command, "--yes", answer="n").stderr, is_done()) == (b"", True)
