"""`undelete`, `backup` and `recover` on local disk, for few and many payloads and for large ones."""

import os
import subprocess
import time

import psutil

from bench.measuring import Targets, heading, in_scratch_folder, require, size_text, table, watching_memory
from coatcheck.units import KIB, MIB
from coatcheck_app.catalog import usage
from tests.scale.rig import values
from tests.support.inspecting import DAY
from tests.support.service_process import COATCHECK, ServiceProcess

FEW, MANY, LARGE = (10_000, 16 * KIB), (100_000, 16 * KIB), (100, 16 * MIB)


def measure(service, *command):
    """Seconds, peak memory and bytes read, with start-up."""
    started = time.perf_counter()
    process = psutil.Popen([COATCHECK, *command], env=service.env, stdout=subprocess.DEVNULL)
    with watching_memory([process]) as memory:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its counters go when it is reaped
    seconds, read = time.perf_counter() - started, process.io_counters().read_chars
    require(process.wait() == 0, f"{command[0]} succeeds")
    return seconds, memory.peak, read


def run_commands(folder, count, size):
    with ServiceProcess(folder, sweep_interval="30d", fence_interval=3) as service, service.client() as cc:
        for _ in range(count // 100):
            values(cc.put_many([os.urandom(size) for _ in range(100)], hold="run", ttl="1d"))
        service.advance(2 * DAY)
        results = {"undelete": measure(service, "undelete", "--prefix", "run")}
        for name in ("backup", "backup, again"):
            results[name] = measure(service, "backup", folder / "backup")
    for path in service.data_dir.glob("catalog.db*"):
        path.unlink()
    results["recover"] = measure(service, "recover")
    with service.catalog() as database:
        require(database.read(usage.total).payloads == count, "every payload is recovered")
    return results


def main(folder):
    results = {work: run_commands(folder / str(work[0]), *work) for work in (FEW, MANY, LARGE)}
    heading("Commands, with their start-up")
    table(
        ["Command", "Payloads", "Seconds", "Payloads/s", "Peak, MiB", "Read, MiB"],
        [
            [
                name,
                f"{count:,} of {size_text(size)}",
                f"{seconds:.1f}",
                round(count / seconds),
                peak // MIB,
                read // MIB,
            ]
            for (count, size), commands in results.items()
            for name, (seconds, peak, read) in commands.items()
        ],
    )
    few, many, large = (results[work]["recover"] for work in (FEW, MANY, LARGE))
    targets = Targets()
    targets.at_least("`recover`: blobs a second", MANY[0] / many[0], 1000, 2000)
    targets.at_most("`recover`: peak memory for ten times the blobs", many[1] / few[1], 1.25, 1.1)
    targets.at_most("`recover`: share of large blobs' bytes read", large[2] / (LARGE[0] * LARGE[1]), 0.05, 0.02)
    targets.report()


if __name__ == "__main__":
    in_scratch_folder(main)
