"""Round trips through this working tree, beside the last release or the commit that `BASELINE` names."""

import os
import subprocess
from pathlib import Path

from bench.measuring import Targets, heading, in_scratch_folder, size_text, table
from bench.racing.contenders import Contender, race
from coatcheck.units import KIB, MIB
from tests.support.service_process import ServiceProcess

BASELINE = os.environ.get("BASELINE", "0916ce2")
PACKAGES = ("app", "sdk", "stores", "migrations")
CALLS_A_TURN = {16 * KIB: 100, 256 * KIB: 50, 4 * MIB: 10, 64 * MIB: 1}
TURNS = 40


def main(folder):
    archive = subprocess.check_output(["git", "archive", BASELINE, *PACKAGES], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    former = {"PYTHONPATH": os.pathsep.join(str(folder / package) for package in PACKAGES)}
    targets, rows = Targets(), []
    with (
        ServiceProcess(folder / "then", env=former) as old,
        ServiceProcess(folder / "now", fence_interval=3) as new,
        Contender.on(old) as then,
        Contender.on(new) as now,
    ):
        for size, calls in CALLS_A_TURN.items():
            results = race({"then": then, "now": now}, TURNS, size=size, calls=calls)
            rows.append([size_text(size), *(f"{1000 * result.median:.2f}" for result in results.values())])
            ratio = results["now"].median / results["then"].median
            targets.at_most(f"{size_text(size)}: times the baseline's time", ratio, 1.05, 1)
    heading("A round trip, with the same client: median ms")
    table(["Size", BASELINE, "Now"], rows)
    targets.report()


if __name__ == "__main__":
    in_scratch_folder(main)
