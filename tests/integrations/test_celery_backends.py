"""Result backends other than Redis, each with its real driver."""

import json
from datetime import timedelta

import bson
import pandas
import pytest
from celery import Celery
from celery.app.task import Context
from celery.backends.base import KeyValueStoreBackend
from kombu import serialization
from pandas.testing import assert_frame_equal

from coatcheck.codecs import pandas_codec
from coatcheck.errors import ConfigurationError
from coatcheck.integrations.celery import install
from tests.integrations.celery_sample import BUDGET
from tests.integrations.celery_workers import LARGE

DAY = 86_400
FRAME = pandas.DataFrame({"tide": [0.5, 1.5]})
CASSANDRA = {"cassandra_servers": ["127.0.0.1"], "cassandra_keyspace": "celery", "cassandra_table": "results"}


class Unknown(KeyValueStoreBackend):
    supports_autoexpire = True


class Collection:
    """Keeps MongoDB's documents as BSON, within the budget."""

    def replace_one(self, query, document, upsert):
        self.stored = bson.encode(document)
        assert len(self.stored) < BUDGET

    def find_one(self, query):
        return bson.decode(self.stored)


@pytest.fixture
def cc(shared_service, tenant):
    with shared_service.client(tenant=tenant, codecs=[pandas_codec()]) as client:
        yield client


@pytest.fixture
def backend(cc, moto):
    """Moto listens at `{address}`. The other backends are not made to connect."""

    def make(url, options=None, **settings):
        app = Celery("sample", backend=url.replace("{address}", f"127.0.0.1:{moto.port}"), set_as_current=False)
        app.conf.update(accept_content=["json", "pickle"], **settings)
        install(app, cc, budget=BUDGET, **(options or {}))
        return app.backend

    return make


def days_held(cc):
    now = cc.details(cc.put("now")).created_at
    return {round((hold.expires_at - now) / timedelta(days=1)) for hold in cc.list_holds(prefix="celery").items}


def test_a_dynamodb_result_is_held_for_the_tables_ttl_and_its_late_deletion(backend, cc):
    dynamodb = backend(f"dynamodb://testing:testing@{{address}}/results?ttl_seconds={90 * DAY}")
    dynamodb.store_result("id", LARGE, "SUCCESS")
    assert dynamodb.get_result("id") == LARGE
    assert days_held(cc) == {98}


@pytest.mark.parametrize(
    ("url", "settings", "days"),
    [
        ("cassandra://", CASSANDRA | {"cassandra_entry_ttl": 90 * DAY}, 91),
        ("redis://{address}", {"result_failure_expires": 9 * DAY}, 10),
        ("cache+memory://", {"result_chord_expires": 9 * DAY}, 11),
    ],
)
def test_a_result_is_held_for_as_long_as_its_backend_keeps_it(backend, cc, url, settings, days):
    made = backend(url, **settings)
    assert made.decode(made.encode(LARGE)) == LARGE
    assert days_held(cc) == {days}


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("dynamodb://testing:testing@{address}/results", {}),
        ("dynamodb://testing:testing@{address}/results?ttl_seconds=-1", {}),
        ("cassandra://", CASSANDRA),
        ("cassandra://", CASSANDRA | {"cassandra_entry_ttl": 0}),
        ("redis://{address}", {"result_failure_expires": 0}),
        (f"{__name__}:Unknown", {}),
    ],
)
def test_a_backend_that_may_keep_results_for_ever_needs_a_retention_to_write(backend, cc, url, settings):
    with pytest.raises(ConfigurationError, match="result_retention"):
        backend(url, **settings)
    stored = backend(url, {"result_retention": "200d"}, **settings).encode(LARGE)
    assert backend(url, {"read_only": True}, **settings).decode(stored) == LARGE
    assert days_held(cc) == {200}


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_mongodb_keeps_large_results_and_extended_arguments(backend, serializer):
    mongodb = backend(
        "mongodb://{address}", {"result_retention": "1d"}, result_serializer=serializer, result_extended=True
    )
    mongodb.collection = Collection()
    mongodb.store_result("id", [LARGE, FRAME], "SUCCESS", request=Context(args=[LARGE, FRAME], kwargs={"small": 1}))
    meta = mongodb.get_task_meta("id")
    assert meta["kwargs"] == {"small": 1}
    for text, frame in (meta["result"], meta["args"]):
        assert text == LARGE
        assert_frame_equal(frame, FRAME)


def test_elasticsearch_keeps_a_large_result_as_text_in_its_document(backend):
    elasticsearch = backend("elasticsearch://{address}", {"result_retention": "1d"})
    document = json.dumps({"result": elasticsearch.encode(meta := {"status": "SUCCESS", "result": LARGE})})
    assert len(document) < BUDGET
    assert elasticsearch.decode_result(json.loads(document)["result"]) == meta


def test_a_backend_that_is_set_to_keep_objects_is_refused(backend):
    with pytest.raises(ConfigurationError, match="elasticsearch_save_meta_as_text"):
        backend("elasticsearch://{address}", {"result_retention": "1d"}, elasticsearch_save_meta_as_text=False)
    serialization.register("bson", bson.encode, bson.decode, "application/bson", "binary")
    try:
        with pytest.raises(ConfigurationError, match="other than bson"):
            backend("mongodb://{address}", {"result_retention": "1d"}, result_serializer="bson")
    finally:
        serialization.unregister("bson")


@pytest.mark.parametrize("read_only", [False, True])
def test_a_returned_envelope_is_not_taken_for_a_large_result(backend, cc, tmp_path, read_only):
    database = backend(f"db+sqlite:///{tmp_path}/results.db", {"result_retention": "1d", "read_only": read_only})
    database.store_result("id", returned := cc.put("[1]").to_dict(), "SUCCESS")
    assert database.get_result("id") == returned


def test_an_envelope_in_a_compressed_result_is_held(backend, cc):
    backend("redis://{address}", result_compression="gzip").encode({"result": cc.put("scan").to_dict()})
    assert days_held(cc) == {2}
