"""Round trips beside Temporal's S3 driver on Ceph, the NATS object store and nginx WebDAV."""

from contextlib import ExitStack
from pathlib import Path

from bench.measuring import Targets, heading, in_scratch_folder, size_text, table
from bench.racing import servers
from bench.racing.chart import draw_ratios
from bench.racing.contenders import PEERS_PYTHON, Contender, race
from coatcheck.units import GIB, KIB, MIB
from tests.scale.rig import bucket_url
from tests.support.brokers import Nats
from tests.support.servers import S3
from tests.support.service_process import ServiceProcess

# Turns, and calls in a turn.
PLAN = {16 * KIB: (10, 100), 256 * KIB: (10, 50), 4 * MIB: (10, 6), 64 * MIB: (7, 1), GIB: (3, 1)}
CHART = Path("build/round-trips.svg")


def main(folder, parts=None):
    with ExitStack() as stack:
        start, targets = stack.enter_context, Targets()
        s3, nats, nginx = map(start, (S3(folder / "s3"), Nats(folder / "nats"), servers.webdav(folder / "nginx")))

        bare = start(servers.Bare(folder / "bare"))

        def service(name, **settings):
            return start(ServiceProcess(folder / name, **settings))

        default, slow = service("default"), service("slow", env=servers.slow_sync(folder))
        ceph = {"endpoint": s3.endpoint, "access_key": s3.access_key, "secret_key": s3.secret_key}
        contenders = {
            "coatcheck": Contender.on(default),
            "coatcheck, async": Contender.on(default, "async_client"),
            "coatcheck, 2 ms syncs": Contender.on(slow, "async_client"),
            "coatcheck on Ceph": Contender.on(service("cached", store=bucket_url(s3)), behind=[s3]),
            "coatcheck on Ceph, no cache": Contender.on(
                service("uncached", store=bucket_url(s3), read_cache_size=0), behind=[s3]
            ),
            "Temporal": Contender("temporal_driver", [s3], PEERS_PYTHON, **ceph, bucket=s3.new_bucket()),
            "NATS": Contender("nats_objects", [nats], PEERS_PYTHON, port=nats.port),
            "nginx": Contender("webdav", [nginx], port=nginx.port),
            "floor": Contender("webdav", [bare], port=bare.port),
            "floor, async": Contender("async_webdav", [bare], port=bare.port),
        }
        for contender in contenders.values():
            start(contender)

        def run(names, size, **turn):
            turns, calls = PLAN[size]
            return race({name: contenders[name] for name in names}, turns, size=size, **{"calls": calls, **turn})

        for part in parts or (one_client, many_clients, on_ceph, with_json, huge):
            part(run, targets)
    targets.report()


def one_client(run, targets):
    names = ["coatcheck", "coatcheck, async", "coatcheck, 2 ms syncs", "Temporal", "NATS", "nginx"]
    results = {size: run([*names, "floor"] if size < MIB else names, size) for size in PLAN if size < GIB}
    show("One client", results)
    for size, each in results.items():
        ours, at = each["coatcheck"].median, size_text(size)
        targets.at_least(f"{at}: times as fast as Temporal", each["Temporal"].median / ours, 4, 8 if size < MIB else 5)
        if size >= 256 * KIB:
            targets.at_least(f"{at}: times as fast as NATS", each["NATS"].median / ours, 1.5, 2)
        if size >= 4 * MIB:
            targets.at_most(f"{at}: times nginx's time", ours / each["nginx"].median, 1.6, 1.2)
    shown = ["coatcheck", "Temporal", "NATS", "nginx"]
    draw_ratios(CHART, {size_text(size): {name: each[name].median for name in shown} for size, each in results.items()})


def huge(run, targets):
    each = run(["coatcheck", "nginx"], GIB)
    show("One client, 1 GiB", {GIB: each})
    targets.at_most("1 GiB: times nginx's time", each["coatcheck"].median / each["nginx"].median, 1.6, 1.2)


def many_clients(run, targets):
    names = ["coatcheck, async", "coatcheck, 2 ms syncs", "NATS", "floor, async"]
    results = {size: run(names, size, at_once=32, calls=320) for size in (16 * KIB, 256 * KIB)}
    heading("32 clients at once")
    table(
        ["Size", "Contender", "Round trips a second", "p99, ms", "CPU, ms"],
        [
            [size_text(size), name, f"{result.rate:.0f}", ms(result.p99), ms(result.cpu)]
            for size, each in results.items()
            for name, result in each.items()
        ],
    )
    for size, each in results.items():
        ratio = each["coatcheck, async"].rate / each["NATS"].rate
        targets.at_least(f"{size_text(size)}, 32 clients: times the rate of NATS", ratio, 1.5, 2)


def on_ceph(run, targets):
    for ours, reads, must, aim in (("coatcheck on Ceph", 4, 1.5, 2), ("coatcheck on Ceph, no cache", 1, 1, 1.3)):
        work = "four reads" if reads == 4 else "one read, no cache"
        results = {size: run([ours, "Temporal"], size, reads=reads) for size in (256 * KIB, 4 * MIB, 64 * MIB)}
        show(f"The same Ceph behind both: one write and {work}", results)
        for size, each in results.items():
            ratio = each["Temporal"].median / each[ours].median
            targets.at_least(f"{size_text(size)} on Ceph, {work}: times as fast as Temporal", ratio, must, aim)


def with_json(run, _):
    names = ["coatcheck", "coatcheck on Ceph", "Temporal", "NATS", "nginx"]
    show("JSON", {size: run(names, size, content="json") for size in (256 * KIB, 4 * MIB)})


def show(title, results):
    heading(title)
    rows = []
    for size, each in results.items():
        first = next(iter(each.values())).median
        for name, result in each.items():
            peaks = (f"{peak / MIB:.0f}" for peak in (result.client_peak, result.server_peak))
            times = map(ms, (result.median, result.p99, result.cpu))
            rows.append([size_text(size), name, *times, *peaks, f"{result.median / first:.2f}"])
    table(["Size", "Contender", "Median, ms", "p99", "CPU", "Client's peak, MiB", "Server's", "Ratio"], rows)


def ms(seconds):
    return f"{1000 * seconds:.2f}" if seconds < 0.1 else f"{1000 * seconds:.0f}"


if __name__ == "__main__":
    in_scratch_folder(main)
