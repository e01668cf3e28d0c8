import shutil

import pytest

from coatcheck.errors import CorruptError
from coatcheck_stores import MARKER_NAME
from tests.scale.rig import blobs_in, bucket_url, files_in, layout, refusal, report
from tests.stores.s3_proxy import s3_error, s3_proxy

SERVE = ("serve", "--port", 0)


def test_the_probe_writes_reads_and_deletes(serve, s3, cleanup):
    proxy, bucket = cleanup.enter_context(s3_proxy(s3.port)), s3.new_bucket()
    serve(store=bucket_url(s3, bucket, proxy.address))
    calls = [request.command for request in proxy.requests if is_about_a_blob(request)]
    assert calls == ["PUT", "GET", "GET", "POST", "GET"]
    assert blobs_in(bucket_url(s3, bucket)) == {}


def is_about_a_blob(request):
    return "?delete" in request.path or not ("?" in request.path or MARKER_NAME in request.path)


@pytest.mark.parametrize("method", ["PUT", "GET", "POST"], ids=["write", "read", "delete"])
def test_a_store_that_denies_one_action_stops_start_up(unstarted, s3, cleanup, method):
    proxy = cleanup.enter_context(s3_proxy(s3.port))
    proxy.intercept = lambda request: (
        request.command == method and is_about_a_blob(request) and s3_error(403, "AccessDenied")
    )
    said = refusal(unstarted(store=bucket_url(s3, address=proxy.address)), *SERVE)
    assert "probe failed" in said
    assert s3.secret_key not in said


def test_an_empty_catalog_is_refused_at_a_full_bucket_and_deletes_nothing(serve, unstarted, s3):
    client = serve(store=(url := bucket_url(s3))).client()
    envelope, before = client.put(b"the only copy"), blobs_in(url)
    assert "belongs to the catalog" in refusal(unstarted(store=url), *SERVE)
    assert (blobs_in(url), client.get(envelope)) == (before, b"the only copy")


def test_a_redis_that_may_evict_is_refused(unstarted, own_redis):
    service = unstarted(store=own_redis("--maxmemory-policy", "allkeys-lru").url)
    assert "maxmemory-policy" in refusal(service, *SERVE)


def test_one_store_under_two_names_is_refused(unstarted, tmp_path):
    url = (tmp_path / "blobs").as_uri()
    assert "same store" in refusal(unstarted(**layout(one=url, other=url)), *SERVE)


def test_a_store_with_payloads_must_be_there_under_any_name_or_path(serve, tmp_path):
    service = serve(**layout(old=(tmp_path / "old").as_uri()))
    envelope = service.client().put(b"kept")
    service.stop()
    service.configure(**layout(new=(tmp_path / "new").as_uri()))
    assert "the store 'old' has payloads" in refusal(service, *SERVE)
    assert list((tmp_path / "new").iterdir()) == []
    (tmp_path / "old").rename(tmp_path / "new")
    service.start()
    assert service.client().get(envelope) == b"kept"


def test_a_store_that_is_lost_for_good_is_replaced_on_the_operators_word(serve):
    service = serve()
    client, blobs = service.client(), service.data_dir / "blobs"
    envelope = client.put(b"lost")
    assert "has a marker" in refusal(service, "store", "rewrite-marker", "default")
    service.stop()
    shutil.rmtree(blobs)
    assert "rewrite-marker" in refusal(service, *SERVE)
    service.cli("store", "rewrite-marker", "default")
    service.start()
    with pytest.raises(CorruptError):
        client.get(envelope)
    client.put(b"lost")
    assert (client.get(envelope), len(files_in(blobs))) == (b"lost", 1)
    assert not report(service, "sweep")["paused"]
