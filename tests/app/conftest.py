import pytest

from tests.support.service_process import ServiceProcess


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def new_catalog(request, tmp_path_factory):
    """Gives the URL of an empty database. Whatever uses it runs on both kinds."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('catalog')}/catalog.db"


@pytest.fixture(scope="session")
def service(new_catalog, tmp_path_factory):
    """It sweeps only when told to. Other tests move its clock too, so take the time from it."""
    with ServiceProcess(
        tmp_path_factory.mktemp("service"), database_url=new_catalog(), sweep_interval="30d"
    ) as running:
        yield running
