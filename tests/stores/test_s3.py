import json
import random
import ssl
import time
import traceback
from datetime import UTC, datetime, timedelta

import minio
import pytest

from coatcheck.units import GIB, MIB
from coatcheck_stores import (
    MARKER_NAME,
    BlobMissingError,
    StoreConfigError,
    StoreDeniedError,
    StoreError,
    StoreFullError,
    StoreUnavailableError,
    s3_writer,
)
from coatcheck_stores.conformance import error_kinds, holds_exactly, new_key, put_blob, start, write_pieces
from tests.stores.s3_proxy import s3_error, s3_proxy

SEVERAL_PARTS = random.randbytes(17 * MIB)


@pytest.fixture
def proxy(s3):
    with s3_proxy(s3.port) as proxy:
        yield proxy


@pytest.fixture
def proxied_url(bucket, proxy):
    return f"s3://{bucket}?endpoint=http://{proxy.address}"


@pytest.fixture
def store(opened, proxied_url):
    return start(opened(proxied_url))


def uploads_in(s3, bucket):
    return [upload["Key"] for upload in s3.client().list_multipart_uploads(Bucket=bucket).get("Uploads", [])]


def versions_in(s3, bucket, key):
    listing = s3.client().list_object_versions(Bucket=bucket, Prefix=key)
    return listing.get("Versions", []) + listing.get("DeleteMarkers", [])


def enable_versioning(s3, bucket):
    s3.client().put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})


def test_the_minio_client_reads_back_the_plain_bytes(s3, bucket, opened):
    store = start(opened(f"s3://{bucket}/team/a=1/"))
    expected = {put_blob(store, data): data for data in (b"small", SEVERAL_PARTS)}
    expected[MARKER_NAME] = store.read_marker()
    client = minio.Minio(f"127.0.0.1:{s3.port}", access_key=s3.access_key, secret_key=s3.secret_key, secure=False)
    for name, data in expected.items():
        is_same = client.get_object(bucket, f"team/a=1/{name}").read() == data
        assert is_same


def test_a_listing_has_foreign_objects_but_not_a_neighbouring_prefix(s3, bucket, opened):
    for name in ("blobs/", "blobs/odd//name +%\N{SNOWMAN}", "blobs-2/other"):
        s3.client().put_object(Bucket=bucket, Key=name, Body=b"abc")
    assert list(start(opened(f"s3://{bucket}/blobs")).scan()) == [("odd//name +%\N{SNOWMAN}", 3)]


def test_a_missing_bucket_is_refused_and_is_not_a_missing_blob(bucket, opened):
    store = opened(f"s3://{bucket}-absent")
    with pytest.raises(StoreConfigError, match="does not exist"):
        store.check()
    assert set(error_kinds(store).values()) == {StoreUnavailableError}


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ((404, "<html>no such route</html>"), StoreUnavailableError),
        (s3_error(503, "SlowDown"), StoreUnavailableError),
        (s3_error(400, "ExpiredToken"), StoreDeniedError),
        (s3_error(400, "KMS.DisabledException"), StoreDeniedError),
        (s3_error(507, "XMinioStorageFull"), StoreFullError),
        (s3_error(400, "XMinioAdminBucketQuotaExceeded"), StoreFullError),
    ],
)
def test_each_answer_has_its_kind_of_error(store, proxy, answer, kind):
    proxy.intercept = lambda request: answer
    for call in (lambda: store.read(new_key(), 0, 1), lambda: put_blob(store, b"x"), store.read_marker):
        with pytest.raises(kind):
            call()


def test_a_reply_that_is_not_from_s3_confirms_no_delete(store, proxy):
    proxy.intercept = lambda request: (200, "Please sign in")
    with pytest.raises(StoreUnavailableError):
        store.delete([new_key()])


def test_a_hung_server_is_unavailable_and_then_recovers(s3, bucket, opened):
    key = put_blob(start(opened(f"s3://{bucket}")), b"kept")
    impatient = opened(f"s3://{bucket}?timeout=0.1")
    with s3.hung():
        assert set(error_kinds(impatient).values()) == {StoreUnavailableError}
        with pytest.raises(StoreUnavailableError):
            put_blob(impatient, SEVERAL_PARTS)
    assert holds_exactly(opened(f"s3://{bucket}"), key, b"kept")


def test_a_full_quota_refuses_writes_while_reads_and_deletes_go_on(s3, bucket, opened):
    user = f"user-{new_key()}"
    s3.admin("user", "create", "--uid", user, "--display-name", user, "--access-key", user, "--secret", "s")
    s3.admin("quota", "set", "--uid", user, "--quota-scope", "bucket", "--max-size", "1M")
    s3.admin("quota", "enable", "--uid", user, "--quota-scope", "bucket")
    minio.Minio(f"127.0.0.1:{s3.port}", access_key=user, secret_key="s", secure=False).make_bucket(user)
    store = start(opened(f"minio://{user}:s@127.0.0.1:{s3.port}/{user}"))
    key = put_blob(store, bytes(MIB // 2))
    for data in (bytes(MIB), SEVERAL_PARTS):
        with pytest.raises(StoreFullError):
            put_blob(store, data)
    assert holds_exactly(store, key, bytes(MIB // 2))
    assert store.delete([key]) == [key]


def test_a_part_that_fails_twice_is_sent_again(store, proxy):
    failures = [s3_error(503, "SlowDown"), s3_error(500, "InternalError")]
    proxy.intercept = lambda request: "partNumber=2" in request.path and failures and failures.pop()
    assert holds_exactly(store, put_blob(store, SEVERAL_PARTS), SEVERAL_PARTS)
    assert failures == []


def test_several_frames_that_fit_one_part_are_one_put_which_is_sent_again(store, proxy):
    failures, content = [s3_error(503, "SlowDown")], SEVERAL_PARTS[: 5 * MIB]
    proxy.intercept = lambda _: failures and failures.pop()
    proxy.requests.clear()
    key = put_blob(store, content)
    assert [request.command for request in proxy.requests] == ["PUT", "PUT"]
    assert holds_exactly(store, key, content)


def test_a_blob_that_lost_a_part_never_commits(store, proxy):
    proxy.intercept = lambda request: "partNumber=1&" in request.path + "&" and s3_error(403, "AccessDenied")
    key = new_key()
    writer = store.create(key, 0)
    with pytest.raises(StoreDeniedError):
        write_pieces(writer, SEVERAL_PARTS * 4)
    with pytest.raises(StoreError):
        writer.commit()
    with pytest.raises(BlobMissingError):
        store.read(key, 0, 1)


def test_an_error_inside_a_successful_completion_fails_the_commit(store, proxy):
    def fail_completion(request):
        return request.command == "POST" and "uploadId" in request.path and s3_error(200, "InvalidPart")

    proxy.intercept = fail_completion
    with pytest.raises(StoreUnavailableError):
        put_blob(store, SEVERAL_PARTS)


def test_unfinished_uploads_are_discarded_by_key(s3, bucket, store):
    abandoned, running = new_key(), new_key()
    for _ in range(2):
        write_pieces(store.create(abandoned, None), SEVERAL_PARTS).abort()
    writer = write_pieces(store.create(running, None), SEVERAL_PARTS)
    s3.client().create_multipart_upload(Bucket=bucket, Key=f"{abandoned}.foreign")
    assert uploads_in(s3, bucket).count(abandoned) == 2
    store.discard_unfinished([abandoned])
    writer.commit()
    assert uploads_in(s3, bucket) == [f"{abandoned}.foreign"]
    assert holds_exactly(store, running, SEVERAL_PARTS)


@pytest.mark.parametrize("size", [None, 0, 100 * GIB, 2000 * GIB])
def test_ten_thousand_parts_hold_the_blob_with_room_to_spare(size):
    part_size = s3_writer.part_size_for(size)
    assert part_size >= 5 * MIB
    assert 10_000 * part_size >= 1.05 * (100 * GIB if size is None else size)


def test_a_blob_that_outgrows_its_parts_is_refused(store, monkeypatch):
    monkeypatch.setattr(s3_writer, "_MOST_PARTS", 1)
    with pytest.raises(StoreFullError, match="parts"):
        write_pieces(store.create(new_key(), 0), SEVERAL_PARTS)


def test_only_confirmed_deletes_are_reported(store, proxy):
    deleted, absent, refused, unmentioned = keys = [new_key() for _ in range(4)]
    result = f"""<DeleteResult><Deleted><Key>{deleted}</Key></Deleted>
        <Error><Key>{absent}</Key><Code>NoSuchKey</Code></Error>
        <Error><Key>{refused}</Key><Code>AccessDenied</Code></Error></DeleteResult>"""
    proxy.intercept = lambda request: request.command == "POST" and (200, result)
    assert set(keys) - set(store.delete(keys)) == {refused, unmentioned}


def test_a_delete_removes_every_version(s3, bucket, store):
    key = put_blob(store, b"private")
    enable_versioning(s3, bucket)
    put_blob(store, b"private", key)
    s3.client().delete_object(Bucket=bucket, Key=key)
    s3.client().put_object(Bucket=bucket, Key=f"{key}.foreign", Body=b"")
    for _ in range(2):
        assert store.delete([key]) == [key]
    assert [version["Key"] for version in versions_in(s3, bucket, key)] == [f"{key}.foreign"]


def test_versions_can_be_left_to_the_bucket(s3, bucket, opened):
    enable_versioning(s3, bucket)
    store = start(opened(f"s3://{bucket}?keep_versions=true"))
    key = put_blob(store, b"recoverable")
    assert store.delete([key]) == [key]
    assert len(versions_in(s3, bucket, key)) == 2


def test_every_object_is_encrypted_with_the_kms_key(s3, bucket, opened):
    store = start(opened(f"s3://{bucket}?kms_key={s3.kms_key}"))
    small, large = put_blob(store, b"small"), put_blob(store, SEVERAL_PARTS)
    for name in (small, large, MARKER_NAME):
        head = s3.client().head_object(Bucket=bucket, Key=name)
        assert (head["ServerSideEncryption"], head["SSEKMSKeyId"]) == ("aws:kms", s3.kms_key)
    assert holds_exactly(store, large, SEVERAL_PARTS)


def test_the_url_outranks_the_s3_variable_which_outranks_the_general_one(bucket, proxy, opened, monkeypatch, s3):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://{proxy.address}")
    start(opened(f"s3://{bucket}?endpoint={s3.endpoint}"))
    assert proxy.requests == []
    start(opened(f"s3://{bucket}?region=eu-west-1"))
    assert {request.command for request in proxy.requests} == {"GET", "PUT"}
    assert all("/eu-west-1/s3/" in request.headers["Authorization"] for request in proxy.requests)


def test_a_private_ca_is_trusted_only_when_named(s3, bucket, opened, authority, tmp_path, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with s3_proxy(s3.port, context) as proxy:
        url = f"minio://{proxy.address}/{bucket}?tls=true"
        with pytest.raises(StoreUnavailableError, match="Certificate"):
            opened(url).read_marker()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        store = start(opened(url))
        assert holds_exactly(store, put_blob(store, b"over TLS"), b"over TLS")


@pytest.fixture
def issue_credentials(bucket, tmp_path, monkeypatch):
    """The profile's credential process prints what this function was last given."""
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/credentials\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    def issue(key):
        expiry = (datetime.now(UTC) + timedelta(minutes=2)).isoformat()
        credentials = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": expiry}
        (tmp_path / "credentials").write_text(json.dumps(credentials))

    return issue


def test_credentials_are_renewed_before_they_expire(issue_credentials, opened, proxy, proxied_url):
    proxy.intercept = lambda request: s3_error(404, "NoSuchKey")
    store = opened(proxied_url)
    for key in ("first", "second"):
        issue_credentials(key)
        time.sleep(0.2)  # obstore asks at most ten times a second
        store.read_marker()
        assert f"Credential={key}/" in proxy.requests[-1].headers["Authorization"]


def test_a_failing_credential_source_is_a_store_error(issue_credentials, opened, proxied_url, tmp_path):
    issue_credentials("first")
    store = opened(proxied_url)
    store.create(new_key(), 0)
    (tmp_path / "credentials").unlink()
    assert set(error_kinds(store).values()) == {StoreUnavailableError}


def test_having_no_credentials_is_a_denial(opened, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(StoreDeniedError, match="no credentials"):
        opened("s3://bucket").check()


def test_a_reply_that_echoes_the_request_does_not_reach_the_error(opened, proxy, proxied_url, monkeypatch):
    token = new_key()
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    proxy.intercept = lambda request: s3_error(403, "SignatureDoesNotMatch", str(request.headers))
    store = opened(proxied_url)
    for call in (store.check, store.read_marker):
        with pytest.raises(StoreDeniedError, match="SignatureDoesNotMatch") as caught:
            call()
        assert token not in "".join(traceback.format_exception(caught.value))


class TestBucketRules:
    EXPIRE = "<Expiration><Days>30</Days></Expiration>"
    TAG = "<Tag><Key>temporary</Key><Value>yes</Value></Tag>"

    @staticmethod
    def transition(storage_class):
        return f"<Transition><Days>30</Days><StorageClass>{storage_class}</StorageClass></Transition>"

    @pytest.fixture
    def is_refused(self, opened, bucket, proxy):
        def check(rule, status="Enabled", tiering=""):
            answers = {
                "lifecycle": f"<L><Rule><ID>tidy</ID><Status>{status}</Status>{rule}</Rule></L>",
                "intelligent-tiering": f"<T>{tiering}</T>",
            }
            answers = {f"/{bucket}?{name}": (200, body) for name, body in answers.items()}
            proxy.intercept = lambda request: answers.get(request.path)
            try:
                opened(f"s3://{bucket}/team/blobs?endpoint=http://{proxy.address}").check()
            except StoreConfigError as error:
                return "'tidy'" in str(error)
            return False

        return check

    def test_a_real_expiry_rule_is_refused_by_name(self, s3, bucket, opened):
        rule = {"ID": "tidy", "Status": "Enabled", "Filter": {"Prefix": "tmp/"}, "Expiration": {"Days": 9}}
        s3.client().put_bucket_lifecycle_configuration(Bucket=bucket, LifecycleConfiguration={"Rules": [rule]})
        opened(f"s3://{bucket}/blobs").check()
        with pytest.raises(StoreConfigError, match=r"'tidy'.*delete blobs"):
            opened(f"s3://{bucket}/tmp/blobs").check()

    @pytest.mark.parametrize(
        ("conditions", "applies"),
        [
            ("<Filter/>", True),
            ("<Prefix>te</Prefix>", True),
            ("<Filter><Prefix>team/blobs/</Prefix></Filter>", True),
            ("<Filter><And><Prefix>team/blobs/a1</Prefix></And></Filter>", True),
            ("<Filter><Prefix>team/blobs/coatcheck</Prefix></Filter>", True),
            ("<Filter><ObjectSizeGreaterThan>9</ObjectSizeGreaterThan></Filter>", True),
            ("<Filter><Tag><Key/><Value/></Tag></Filter>", True),
            ("<Prefix>logs/</Prefix>", False),
            ("<Filter><Prefix>team/blobs/logs/</Prefix></Filter>", False),
            (f"<Filter>{TAG}</Filter>", False),
            (f"<Filter><And><Prefix>team/</Prefix>{TAG}</And></Filter>", False),
        ],
    )
    def test_an_expiry_is_refused_if_it_covers_our_objects(self, is_refused, conditions, applies):
        assert is_refused(conditions + self.EXPIRE) == applies

    def test_rules_that_keep_blobs_readable_are_accepted(self, is_refused):
        assert not is_refused(self.EXPIRE, status="Disabled")
        assert not is_refused(self.transition("GLACIER_IR") + self.transition("INTELLIGENT_TIERING"))
        assert not is_refused("<Expiration><ExpiredObjectDeleteMarker>true</ExpiredObjectDeleteMarker></Expiration>")

    def test_moves_to_an_archive_are_refused(self, is_refused):
        assert is_refused(self.transition("STANDARD_IA") + self.transition("DEEP_ARCHIVE"))
        archiving = "<IntelligentTieringConfiguration><Status>Enabled</Status></IntelligentTieringConfiguration>"
        assert is_refused(self.transition("INTELLIGENT_TIERING"), tiering=archiving)

    @pytest.mark.parametrize(
        ("setting", "option"), [("lifecycle", "check_lifecycle=false"), ("versioning", "keep_versions=true")]
    )
    def test_an_unreadable_setting_is_refused_unless_waived(self, opened, proxy, proxied_url, setting, option):
        proxy.intercept = lambda request: request.path.endswith(setting) and s3_error(403, "AccessDenied")
        with pytest.raises(StoreDeniedError, match=option):
            opened(proxied_url).check()
        assert start(opened(f"{proxied_url}&{option}")).read_marker()

    def test_a_server_without_these_features_is_accepted(self, opened, proxy, proxied_url):
        features = ("lifecycle", "versioning")
        proxy.intercept = lambda request: request.path.endswith(features) and s3_error(501, "NotImplemented")
        assert start(opened(proxied_url)).read_marker()
