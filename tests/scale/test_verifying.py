import os

from coatcheck.units import KIB, MIB
from tests.scale.rig import blobs_in, bucket_url, by_content, flip_a_bit, refusal, repeating, report


def test_verify_names_each_fault_fails_on_loss_and_deletes_nothing(serve):
    service = serve()
    client, folder = service.client(), service.data_dir / "blobs"
    names = ["sound", "missing", "short", "long", "flipped", "unreadable", "ended"]
    digests = {client.put(name, ttl="1h" if name == "ended" else "1d").payload.digest: name for name in names}
    blobs = by_content(service.blob_files())
    service.advance(7200)

    def faults(*options, status):
        findings = report(service, "verify", *options, status=status)["findings"]
        return {digests.get(each["digest"], each["key"]): each["fault"] for each in findings}

    (folder / "notes.txt").write_text("foreign")
    (folder / "00").mkdir(exist_ok=True)
    (folder / "00" / ("0" * 32)).write_text("another catalog's")
    blobs["ended"].unlink()
    flip_a_bit(blobs["flipped"])
    unknown = {"./notes.txt": "unknown", "0" * 32: "unknown"}
    assert faults(status=0) == unknown

    blobs["missing"].unlink()
    blobs["short"].write_text("shor")
    blobs["long"].write_bytes(blobs["long"].read_bytes() + b"er")
    blobs["unreadable"].unlink()
    blobs["unreadable"].mkdir()
    before = sorted(folder.rglob("*"))
    lost = {"missing": "missing", "short": "damaged", "long": "damaged", "unreadable": "unreadable"}
    assert faults(status=1) == unknown | lost
    assert faults("--read-data", status=1) == unknown | lost | {"flipped": "damaged"}
    assert sorted(folder.rglob("*")) == before


def test_verify_reads_the_store_and_not_the_cache(serve, s3):
    bucket = s3.new_bucket()
    service = serve(store=bucket_url(s3, bucket))
    service.client().put(b"cached")
    (key,) = blobs_in(bucket_url(s3, bucket))
    stored = s3.client().get_object(Bucket=bucket, Key=key)["Body"].read()
    s3.client().put_object(Bucket=bucket, Key=key, Body=stored.replace(b"cached", b"CACHED"))
    assert "damaged or unreadable: 1 payload" in refusal(service, "verify", "--read-data")


def test_verify_reports_nothing_false_under_traffic(serve, postgres):
    service = serve(database_url=postgres.new_database(), sweep_interval=0.05, release_grace=0)
    client = service.client()
    client.put_many([os.urandom(KIB) for _ in range(50)])

    def release():
        client.release(client.put(os.urandom(KIB), hold="brief"), "brief")

    with repeating(
        release, lambda: client.erase(client.put(os.urandom(3 * MIB))), lambda: client.put(os.urandom(9), ttl=1)
    ):
        reports = [report(service, "verify", *options) for options in ([], ["--read-data"])]
    assert [(each["findings"], each["payloads"] >= 50) for each in reports] == [([], True)] * 2
