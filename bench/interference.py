"""Small calls beside a huge upload and beside a sweep, and how fast a sweep is."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from bench.measuring import Targets, heading, in_scratch_folder, table
from bench.racing.contenders import Contender, Result
from coatcheck.units import GIB, KIB, MIB
from coatcheck_app.catalog import usage
from tests.scale.rig import values
from tests.support.inspecting import DAY, wait_until
from tests.support.service_process import ServiceProcess

EXPIRING = 20_000


def main(folder):
    targets = Targets()
    with (
        # With no window, one sweep both ends the payloads and deletes them.
        ServiceProcess(folder, sweep_interval=1, undelete_window=0) as service,
        service.catalog() as database,
        Contender.on(service) as small,
        Contender.on(service, "async_client") as many,
        service.client(tenant="beside") as cc,
    ):

        def small_calls(busy):
            result = Result()
            while busy():
                small.take_turn(result, size=16 * KIB, calls=20)
            return result

        def unswept():
            counts = database.read(partial(usage.read, tenant="beside"))
            return counts.payloads + counts.soft_deleted_payloads

        def expire():
            for _ in range(EXPIRING // 1000):
                values(cc.put_many([os.urandom(16 * KIB) for _ in range(1000)], ttl="1d"))
            service.advance(DAY)
            wait_until(lambda: cc.usage().payloads < EXPIRING)

        small.take_turn(Result(), size=16 * KIB, calls=200)
        quiet = small.take_turn(Result(), size=16 * KIB, calls=3000)
        rates = [many.take_turn(Result(), size=16 * KIB, calls=1600, reads=0, at_once=32).rate for _ in range(3)]
        with ThreadPoolExecutor(1) as beside:
            upload = beside.submit(cc.put, itertools.repeat(os.urandom(MIB), 5 * GIB // MIB))
            results = {"a 5 GiB upload": small_calls(lambda: not upload.done())}
        cc.erase(upload.result())
        expire()
        results["a sweep"] = small_calls(unswept)
        expire()
        started, left = time.perf_counter(), unswept()
        while unswept():
            time.sleep(0.02)
        swept = left / (time.perf_counter() - started)

    heading("16 KiB round trips beside other work")
    table(
        ["Beside", "Round trips", "Median, ms", "p99"],
        [
            [name, len(result.times), f"{1000 * result.median:.2f}", f"{1000 * result.p99:.2f}"]
            for name, result in {"nothing": quiet, **results}.items()
        ],
    )
    heading("16 KiB payloads a second")
    table(["Checked in by 32 clients", "Swept"], [[f"{median(rates):.0f}", f"{swept:.0f}"]])
    for name, result in results.items():
        targets.at_most(f"p99 beside {name}: times the quiet p99", result.p99 / quiet.p99, 5, 2)
    targets.at_least("Sweeping: times the fastest check-in rate", swept / max(rates), 2, 5)
    targets.report()


if __name__ == "__main__":
    in_scratch_folder(main)
