"""Two replicas on PostgreSQL and S3 under mixed load with short TTLs. One is killed halfway."""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

from bench.measuring import heading, in_scratch_folder, require, table
from coatcheck.errors import CoatcheckError, GoneError, UnavailableError
from coatcheck.units import KIB, MIB
from coatcheck_stores import MARKER_NAME
from tests.scale.rig import ADMIN_KEY, bucket_url, raw
from tests.support.servers import S3, Postgres
from tests.support.service_process import ServiceProcess

SECONDS, CLIENTS = 30, 8
SIZES = {KIB: 60, 64 * KIB: 30, 2 * MIB: 9, 10 * MIB: 1}
LONGEST_HOLD = 3600


@dataclass
class Outcome:
    calls: Counter = field(default_factory=Counter)
    held: int = 0
    faults: list = field(default_factory=list)
    left: list = field(default_factory=list)


class Load:
    """Each step writes on one replica and goes on at either, with no retries."""

    def __init__(self, replicas, outcome):
        self.clients = [replica.client(retries=0) for replica in replicas]
        self.outcome, self.held, self.killing = outcome, [], False
        # These expire and come back over and over, so that check-ins race with their sweeps.
        self.recurring = [os.urandom(KIB) for _ in range(50)]

    def run(self, until):
        steps = (self.keep, self.let_expire, self.revive, self.fan_out)
        while time.monotonic() < until:
            clients = self.clients
            step, writer, reader = random.choice(steps), random.choice(clients), random.choice(clients)
            try:
                step(writer, reader, os.urandom(*random.choices(list(SIZES), list(SIZES.values()))))
                self.outcome.calls[step.__name__] += 1
            except CoatcheckError as error:
                cut_off = isinstance(error, UnavailableError) and self.killing and {writer, reader} != {clients[-1]}
                if not cut_off:
                    self.outcome.faults.append(f"{step.__name__}: {error!r}")
            time.sleep(0.01)

    def keep(self, writer, reader, content):
        self.held.append(writer.put(content, ttl=LONGEST_HOLD))
        reader.get(random.choice(self.held))

    def let_expire(self, writer, reader, content):
        envelope = writer.put(content, ttl=1)
        try:
            reader.get(envelope)
        except GoneError as gone:
            if gone.reason != "expired":
                raise

    def revive(self, writer, reader, _):
        name = os.urandom(8).hex()
        envelope = writer.put(random.choice(self.recurring), hold=name, ttl=LONGEST_HOLD)
        reader.get(envelope)
        reader.release(envelope, name)

    def fan_out(self, writer, reader, content):
        self.held.append(envelope := writer.put(content, hold=["first", "second"], ttl=LONGEST_HOLD))
        reader.release(envelope, "first")
        writer.get(envelope)


def survive_a_kill(folder, postgres, s3, seconds):
    outcome, bucket = Outcome(), s3.new_bucket()
    settings = {
        "database_url": postgres.new_database(),
        "store": bucket_url(s3, bucket),
        "admin_key": ADMIN_KEY,
        "sweep_interval": 0.25,
        "release_grace": 0,
        "read_cache_size": 0,  # so that every read is proof of the bucket
    }
    with ServiceProcess(folder / "victim", **settings) as victim, ServiceProcess(folder / "other", **settings) as other:
        load = Load([victim, other], outcome)
        with (
            raw(victim).begin("PUT", "/v1/payloads", {"Content-Length": 64 * MIB}) as unfinished,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            unfinished.sendall(os.urandom(24 * MIB))
            runs = [pool.submit(load.run, time.monotonic() + seconds) for _ in range(CLIENTS)]
            time.sleep(seconds / 2)
            load.killing = True
            victim.kill()
            load.clients = load.clients[1:]
            for run in runs:
                run.result()

        for envelope in load.held:
            try:
                load.clients[0].get(envelope)  # checks the SHA-256
                outcome.held += 1
            except CoatcheckError as error:
                outcome.faults.append(f"a held payload: {error!r}")

        deadline = time.monotonic() + 60
        while leftovers(s3, bucket) and time.monotonic() < deadline:
            other.advance(LONGEST_HOLD)
            other.run_sweepers_for(LONGEST_HOLD)
            time.sleep(0.25)
        outcome.left = leftovers(s3, bucket)
    return outcome


def leftovers(s3, bucket):
    with closing(s3.client()) as client:
        objects = client.list_objects_v2(Bucket=bucket)["Contents"]
        uploads = client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    return [entry["Key"] for entry in objects + uploads if entry["Key"] != MARKER_NAME]


def main(folder):
    with Postgres(folder / "postgres") as postgres, S3(folder / "s3") as s3:
        outcome = survive_a_kill(folder, postgres, s3, SECONDS)
    heading(f"Two replicas, {CLIENTS} clients for {SECONDS} s, one replica killed halfway")
    table(
        ["Steps", "Held payloads read from the other", "Faults", "Left in the bucket besides its marker"],
        [[outcome.calls.total(), outcome.held, len(outcome.faults), len(outcome.left)]],
    )
    require(not outcome.faults, f"no fault: {outcome.faults[:3]}")
    require(not outcome.left, "only the marker is left")


if __name__ == "__main__":
    in_scratch_folder(main)
