import pytest

from coatcheck.codecs import arrow_codec, numpy_codec, pandas_codec


@pytest.fixture
def scientist(shared_service, tenant):
    with shared_service.client(tenant=tenant, codecs=[arrow_codec(), numpy_codec(), pandas_codec()]) as client:
        yield client


@pytest.fixture
def sent(scientist):
    """A value as its reader gets it."""
    return lambda value, **options: scientist.unwrap(scientist.wrap({"v": value}, **options).to_json()).value()["v"]
