import os
from contextlib import suppress

import pytest
import urllib3

from coatcheck.errors import CorruptError, UnavailableError
from coatcheck_app.catalog import identity
from tests.support.inspecting import HOUR, blob_file, flip_byte, wait_until
from tests.support.raw_http import RawHttp
from tests.support.service_process import ServiceProcess

CHECK_INS = ("coatcheck_call_seconds_count", "check_in", "201")


def answers(service):
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{service.url}/healthz", headers={"Connection": "close"}, retries=False).status
    return False


def test_counts_are_summed_over_workers_and_outlive_them(tmp_path, scrape, logged):
    with ServiceProcess(tmp_path, workers=2, sweep_interval=0.2) as service:

        def check_in_ten():
            for _ in range(10):  # each on a new connection, which either worker may take
                http = RawHttp(service.url, service.key)
                assert http("POST", "/v1/payloads", os.urandom(1000), {"Connection": "close"}).status == 201

        def workers():
            return [each for each in service.processes if "spawn_main" in " ".join(each.cmdline())]

        def has_counted(count):
            samples = scrape(service)
            names = ("coatcheck_received_bytes_total", "coatcheck_stored_bytes")
            return [samples.get(CHECK_INS), *(samples.get((name,)) for name in names)] == [count, *[count * 1000] * 2]

        check_in_ten()
        wait_until(lambda: has_counted(10))
        victims = workers()
        assert len(victims) == 2
        for victim in victims:
            victim.kill()
        wait_until(lambda: logged(service, logger="_granian", level="error"))
        wait_until(lambda: not any(victim.is_running() for victim in victims) and answers(service))
        check_in_ten()
        wait_until(lambda: has_counted(20))


def test_sweeps_damage_and_outages_show_in_the_metrics(tmp_path, new_catalog, scrape, tenant):
    with (
        ServiceProcess(tmp_path, database_url=new_catalog(), sweep_interval=0.2) as service,
        service.client(tenant=tenant, retries=0) as cc,
    ):

        def shows(name, value, *labels):
            wait_until(lambda: scrape(service)[f"coatcheck_{name}", *labels] == value)

        def pause_deletion(paused):
            with service.catalog() as database:
                database.write(lambda session: identity.pause_deletion(session, paused))
            shows("deletion_paused", paused)

        store = cc.details(kept := cc.put(os.urandom(50_000))).store
        before = scrape(service)["coatcheck_sent_bytes_total",]
        cc.get(kept)
        assert scrape(service)["coatcheck_sent_bytes_total",] >= before + 50_000

        pause_deletion(True)
        wait_until(lambda: scrape(service)["coatcheck_sweeps_total", "paused"])
        cc.put(b"brief", ttl="1m")
        service.advance(HOUR)
        shows("undelete_window_bytes", 5)
        shows("stored_bytes", 50_000)
        shows("sweep_backlog_payloads", 0)
        stalled = scrape(service)
        pause_deletion(False)
        service.run_sweepers_for(HOUR)
        shows("swept_bytes_total", 5)
        shows("undelete_window_payloads", 0)
        last = ("coatcheck_last_successful_sweep_timestamp_seconds",)
        wait_until(lambda: scrape(service)[last] > stalled[last])

        shows("damaged_reads_total", 0, store)
        flip_byte(blob := blob_file(service, kept), 7)
        with pytest.raises(CorruptError):
            cc.get(kept)
        shows("damaged_reads_total", 1, store)

        blob.unlink()
        blob.mkdir()
        with pytest.raises(UnavailableError):
            cc.get(kept)
        samples = scrape(service)
        assert samples["coatcheck_store_errors_total", "unavailable", store] == 1
        assert not [key for key in samples if tenant in str(key) or "sha256" in str(key)]


def test_the_backlog_is_what_has_ended_and_no_sweep_has_seen(tmp_path, scrape):
    service = ServiceProcess(tmp_path, sweep_interval="30d")
    with service, service.client() as cc:
        cc.put(b"brief", ttl="1m")
    service.advance(HOUR)
    with service:
        samples = scrape(service)
    assert samples["coatcheck_sweep_backlog_payloads",] == 1
    assert samples["coatcheck_sweep_backlog_age_seconds",] >= HOUR - 60


def test_the_gauge_of_expiring_holds_rises_days_ahead_and_falls_on_renewal(serve, scrape):
    def gauge_reads(count):
        wait_until(lambda: scrape(service)["coatcheck_expiring_consumer_holds",] == count)

    service = serve(sweep_interval=0.1)
    with service.client() as cc:
        cc.put(b"x", consumers=["index", "archive"], control={"item": {"id": "1"}}, ttl="45d", hold="kafka/orders")
        service.advance(41 * 24 * HOUR)
        gauge_reads(2)
        cc.renew_holds(consumer="index", ttl="45d")
        gauge_reads(1)
