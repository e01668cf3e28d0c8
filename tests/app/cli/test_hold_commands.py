import shlex

import pytest

from tests.support.inspecting import DAY, GRACE, minutes_until

CONTROL = {"pipeline": {"id": "ingest"}, "execution": {"id": "run-1", "step_id": "ocr"}, "item": {"id": "p3"}}


def unreleased(cc):
    return [hold.name for hold in cc.list_holds().items if hold.released_at is None]


def test_hold_extends_the_ttl_hold(cli, service, cc):
    envelope = cc.put(b"kept", ttl="1h")
    assert b"payloads: 1" in cli("hold", "-", "--ttl", "3h", input=envelope.to_json())
    assert minutes_until(service, cc.details(envelope).ttl_expires_at) == 180


def test_every_name_that_is_given_is_held(cli, cc):
    message = cc.put(b"kept").to_json()
    held = cli.json("hold", "-", "--name", "a", "--hold", "b", "--ttl", "never", input=message)
    assert (held, unreleased(cc)) == ({"payloads": 1, "expires_at": None}, ["a", "b"])


def test_every_name_and_prefix_is_renewed_and_one_that_matches_nothing_fails(cli, service, cc, tenant):
    cc.put(b"kept", hold=["a", "b", "run-4/x", "run-42/x"], ttl="1h")
    renewing = ("hold", "--tenant", tenant, "--ttl", "2h")
    assert cli.json(*renewing, "--name", "a", "--prefix", "run-4") == {"renewed": 2}
    assert "'typo'" in cli.failure(*renewing, "--name", "typo", "--name", "b")
    assert [minutes_until(service, hold.expires_at) for hold in cc.list_holds().items] == [120, 120, 120, 60]


def test_every_consumer_that_is_given_is_released(cli, cc):
    message = cc.put(b"shared", control=CONTROL, consumers=["a", "b", "c"]).to_json()
    assert cli.json("release", "-", "--consumer", "a", "--consumer", "b", input=message)["released"] == 2
    assert unreleased(cc) == ["ingest/run-1/ocr/p3/c"]


def test_a_release_by_prefix_fails_if_a_locked_hold_stays(cli, cc, tenant):
    cc.put(b"plain", hold=["run-4/plain", "run-42/plain"])
    cc.put(b"evidence", hold="run-4/court", ttl="1d", locked=True)
    assert "locked: 1 holds stay" in cli.failure("release", "--tenant", tenant, "--prefix", "run-4")
    assert unreleased(cc) == ["run-4/court", "run-42/plain"]


@pytest.mark.parametrize("arguments", ["hold --name a", "release -", "release - --prefix a", "release --consumer a"])
def test_options_that_do_not_go_together_are_refused(cli, arguments):
    assert "give an envelope file" in cli.failure(*arguments.split())


def test_a_mistyped_consumer_hold_or_prefix_fails_and_names_those_there_are(cli, cc, tenant):
    message = cc.put(b"shared", control=CONTROL, consumers=["index", "archive"]).to_json()
    line = cli.failure("release", "-", "--consumer", "indx", "--consumer", "archive", input=message)
    assert line.endswith("no consumer 'indx'; its consumers are 'archive', 'index'")
    assert "'ingest/run-1/ocr/p3/index'" in cli.failure("release", "-", "--name", "index", input=message)
    assert "'ingest/run-1'" in cli.failure("release", "--prefix", "ingest/run1", "--tenant", tenant)
    assert "'archive', 'index'" in cli.failure("hold", "--consumer", "indx", "--ttl", "1d", "--tenant", tenant)
    assert unreleased(cc) == ["ingest/run-1/ocr/p3/index"]


def test_a_repeated_release_is_quiet(cli, service, cc, tenant):
    message = cc.put(b"shared", control=CONTROL, consumers=["index", "archive"], hold="run/1").to_json()
    for expected in (1, 0):
        assert cli.json("release", "-", "--consumer", "index", input=message)["released"] == expected
        assert cli.json("release", "--prefix", "run", "--tenant", tenant)["released"] == expected
        service.advance(GRACE)


def test_stats_names_a_late_consumer_and_the_command_that_renews_its_holds(cli, service, cc, tenant):
    cc.put(b"shared", control=CONTROL, consumers=["the index"])
    service.advance(26 * DAY)
    line = cli("stats", "--tenant", tenant).decode().splitlines()[0]
    assert line.startswith(f"Consumer 'the index' of tenant '{tenant}' has 1 unreleased hold")
    assert cli.json(*shlex.split(line.partition("To renew: coatcheck ")[2])) == {"renewed": 1}
    assert cc.stats().expiring_consumers == []


def test_a_name_or_prefix_may_start_with_a_dash(cli, cc, tenant):
    cc.put(b"x", control={"item": {"id": "7"}}, consumers=["-a", "b"], hold="-nightly")

    def listed(*arguments):
        return [line.split()[1] for line in cli("ls", *arguments, "--tenant", tenant).decode().splitlines()]

    assert listed("-/-/-/7") == listed("-") == ["-/-/-/7/-a", "-/-/-/7/b"]
    assert (listed("-/-", "--consumer", "-a"), listed("-nightly")) == (["-/-/-/7/-a"], ["-nightly"])
    assert "--hlds is not an option" in cli.failure("ls", "--hlds", "--tenant", tenant, status=2)
    assert cli.json("hold", "--name", "-/-/-/7/b", "--ttl", "90d", "--tenant", tenant) == {"renewed": 1}
    assert cli.json("release", "--prefix", "-/-", "--consumer", "-a", "--tenant", tenant)["released"] == 1
    assert unreleased(cc) == ["-/-/-/7/b", "-nightly"]
    assert cli.json("undelete", "--prefix", "-/-", "--tenant", tenant) == {"undeleted": 1}
