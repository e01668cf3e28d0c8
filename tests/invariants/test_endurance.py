import json
import os
import time
from collections import Counter
from contextlib import suppress
from statistics import median

import pytest

from tests.invariants.rig import SOAK
from tests.invariants.traffic import Traffic
from tests.scale.rig import eventually, repeating
from tests.support.inspecting import DAY
from tests.support.service_process import ServiceProcess

SECONDS = int(os.environ.get("SOAK_SECONDS", 1800)) if SOAK > 1 else 2
USERS, PAUSE = 3, 0.1 if SOAK > 1 else 0
TTL = 20 if SOAK > 1 else 1
# How far the last quarter's median may pass the second's. The store's size follows the sizes that were drawn.
# The catalog grows for the first 15 minutes, which is the least time that a record's own text is held.
GROWTH = {"memory": 1.1, "files": 1.2, "threads": 1.2, "store": 1.3, "catalog": 1.1}


def size_of(paths):
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def sample(service):
    processes = service.processes
    return {
        "memory": sum(process.memory_info().rss for process in processes),
        "files": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
        "store": size_of(service.blob_files()),
        "catalog": size_of(service.data_dir.glob("catalog.db*")),
    }


def medians_by_quarter(samples):
    quarters = [samples[len(samples) * number // 4 : len(samples) * (number + 1) // 4] for number in range(4)]
    return {name: [median(each[name] for each in quarter) for quarter in quarters] for name in GROWTH}


def paced(user):
    def step():
        user.step()
        time.sleep(PAUSE)

    return step


@pytest.mark.timeout(2 * SECONDS + 180)
def test_mixed_load_loses_nothing_leaves_nothing_and_levels_off(tmp_path, record_property):
    brief = {"sweep_interval": TTL / 10, "release_grace": TTL / 10, "tombstone_ttl": TTL if SOAK > 1 else DAY}
    with ServiceProcess(tmp_path, **brief) as service, (tmp_path / "samples.jsonl").open("w", 1) as kept:
        users, samples = [Traffic(service, seed, TTL) for seed in range(USERS)], []
        with repeating(*map(paced, users)):
            for _ in range(SECONDS):
                time.sleep(1)
                samples.append(sample(service))
                print(json.dumps(samples[-1]), file=kept)
        record_property("counts", dict(sum((user.finish() for user in users), Counter())))
        assert "Traceback" not in service.log

        def drained():
            service.advance(DAY)
            service.run_sweepers_for(DAY)
            return service.blob_files() == []

        eventually(drained)
    if SOAK > 1:
        record_property("medians", medians := medians_by_quarter(samples))
        assert {name: each for name, each in medians.items() if each[3] > each[1] * GROWTH[name]} == {}
