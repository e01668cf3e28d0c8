import re
import shutil
import subprocess
from pathlib import Path

import pytest
import urllib3
import yaml

RULES = Path(__file__).parents[3] / "deploy/alerts.yml"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
needs_promtool = pytest.mark.skipif(shutil.which("promtool") is None, reason="promtool is not installed")

CALLS = 'coatcheck_call_seconds_count{call="check_in",status="%d"}'
# A series, with its values by the minute when all is well and when it is not, and the labels of the alert.
CASES = {
    "CoatcheckDown": ("up{}", "1x90", "0x90", {}),
    "CoatcheckCatalogDown": ("coatcheck_catalog_up{}", "1x88 0 0", "0x90", {}),
    "CoatcheckCallsFailing": (CALLS % 503, "0+1x90", "0+10x90", {}),
    "CoatcheckPayloadDamaged": ('coatcheck_damaged_reads_total{store="s"}', "1x90", "0x80 1x9", {"store": "s"}),
    "CoatcheckStoreFailing": ('coatcheck_store_errors_total{kind="full"}', "0x87 1x2", "0+1x90", {"kind": "full"}),
    "CoatcheckConsumerHoldsExpiring": ("coatcheck_expiring_consumer_holds{}", "0x85 1x4", "3x90", {}),
    "CoatcheckDeletionPaused": ("coatcheck_deletion_paused{}", "0x90", "1x90", {}),
    "CoatcheckNotSweeping": ("coatcheck_last_successful_sweep_timestamp_seconds{}", "0+60x90", "0x90", {}),
    "CoatcheckSweeperBehind": ("coatcheck_sweep_backlog_age_seconds{}", "50x90", "0+60x90", {}),
}


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


@needs_promtool
def test_each_alert_fires_on_its_trouble_and_not_before(tmp_path):
    def case(name, series, values, expected):
        given = {CALLS % 201: "0+100x90", series: values}
        return {
            "interval": "1m",
            "input_series": [
                {"series": each.replace("{", '{job="coatcheck",'), "values": values} for each, values in given.items()
            ],
            "alert_rule_test": [{"eval_time": "90m", "alertname": name, "exp_alerts": expected}],
        }

    tests = []
    for name, rule in ALERTS.items():
        series, well, unwell, labels = CASES[name]
        alert = {"exp_labels": {"job": "coatcheck", **labels, **rule["labels"]}, "exp_annotations": rule["annotations"]}
        tests += [case(name, series, well, []), case(name, series, unwell, [alert])]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    promtool("check", "rules", "--lint-fatal", RULES)
    promtool("test", "rules", tmp_path / "tests.yml")


@needs_promtool
def test_the_metrics_follow_the_conventions_of_prometheus(shared_service):
    promtool("check", "metrics", input=urllib3.request("GET", f"{shared_service.url}/metrics").data)


def test_every_metric_that_an_alert_or_the_manual_names_is_exported(shared_service, scrape):
    scrape(shared_service)  # so that there has been a call
    exported = {name for name, *_ in scrape(shared_service)}
    for page in (RULES, RULES.parents[1] / "docs/telemetry.md"):
        named = set(re.findall(r"\bcoatcheck_\w+", page.read_text()))
        assert len(named) > 5
        assert {name for name in named if not {name, f"{name}_count"} & exported} == set()
