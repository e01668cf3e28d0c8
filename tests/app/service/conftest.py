import pytest

from coatcheck_app.service.core import Service
from coatcheck_app.service.starting import prepare
from coatcheck_app.settings import Settings


@pytest.fixture
def settings():
    return {}


@pytest.fixture
def core(new_catalog, tmp_path, settings):
    """The service's layer in this process, on a catalog and a disk of its own."""
    prepare(chosen := Settings(data_dir=tmp_path, database_url=new_catalog(), **settings))
    with Service(chosen) as opened:
        yield opened
