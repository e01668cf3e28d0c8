"""Calls on a catalog of a million payloads, beside a new one."""

import os
from contextlib import ExitStack
from functools import partial

from bench.measuring import Targets, alternate, heading, in_scratch_folder, table
from coatcheck.units import KIB
from coatcheck_app.catalog import holds, payloads
from coatcheck_app.catalog.holds import Term
from tests.support.servers import Postgres
from tests.support.service_process import ServiceProcess

PAYLOADS, BATCH, ROUNDS = 1_000_000, 50_000, 400
CALLS = {
    "write": lambda cc, _, content: cc.put(content),
    "read": lambda cc, known, _: cc.get(next(known)),
    "hold": lambda cc, known, content: cc.hold(next(known), f"run/{content[:8].hex()}"),
    "first page of payloads": lambda cc, *_: cc.list_payloads(),
    "first page of holds": lambda cc, *_: cc.list_holds(),
}


def main(folder):
    targets, rows = Targets(), []
    with Postgres(folder / "postgres") as postgres:
        for kind, settings in {"SQLite": dict, "PostgreSQL": lambda: {"database_url": postgres.new_database()}}.items():
            with ExitStack() as stack:
                services = {
                    name: stack.enter_context(ServiceProcess(folder / kind / name, **settings()))
                    for name in ("new", "full")
                }
                fill(services["full"])
                clients = {name: stack.enter_context(service.client()) for name, service in services.items()}
                known = {name: [cc.put(new_content()) for _ in range(ROUNDS + 1)] for name, cc in clients.items()}
                for call, act in CALLS.items():
                    contenders = {name: partial(act, cc, iter(known[name])) for name, cc in clients.items()}
                    times = alternate(contenders, new_content, ROUNDS)
                    rows.append([kind, call, *(f"{1000 * time:.2f}" for time in times.values())])
                    targets.at_most(f"{kind}, {call}: times a new one's", times["full"] / times["new"], 1.25, 1.1)
                times = alternate({name: lambda _, cc=cc: cc.stats() for name, cc in clients.items()}, int, 3)
                rows.append(
                    [kind, "`stats`, which reads every row", *(f"{1000 * time:.0f}" for time in times.values())]
                )
    heading("A million payloads, each with a named hold: median ms")
    table(["Catalog", "Call", "New", "Full"], rows)
    targets.report()


def new_content():
    return os.urandom(16 * KIB)


def fill(service):
    """Rows like a real payload's, in the same tenant. They have no blobs on disk."""
    with service.client() as cc, service.catalog() as database:
        real = cc.put(new_content())
        model = database.read(partial(payloads.find, tenant=real.tenant, digest=real.payload.digest))

        def add(session, first):
            for number in range(first, first + BATCH):
                digest, blob = f"sha256:{os.urandom(32).hex()}", model.blob._replace(blob_key=f"{number:032x}")
                hold = Term(f"run/{os.urandom(8).hex()}", model.ends_at)
                holds.insert_payload(session, model.tenant, digest, model.size, blob, [hold])

        for first in range(0, PAYLOADS, BATCH):
            database.write(partial(add, first=first))
        if not database.local:  # what autovacuum would get to in the middle of the timing
            with database.engine.connect() as connection:
                connection.exec_driver_sql("VACUUM ANALYZE")
                connection.exec_driver_sql("CHECKPOINT")


if __name__ == "__main__":
    in_scratch_folder(main)
