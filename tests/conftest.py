import os
import secrets

import pytest

from tests.support.raw_http import RawHttp
from tests.support.service_process import ServiceProcess

pytest_plugins = ["tests.support.server_fixtures", "tests.support.service_fixtures"]
pytest.register_assert_rewrite("coatcheck_stores.conformance", "tests.scale.rig", "tests.recovery.rig")


@pytest.fixture(autouse=True, scope="session")
def _away_from_real_services(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("COATCHECK_", "AWS_"))]:
            patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))
        patch.setenv("COATCHECK_FENCE_INTERVAL", "0.001")  # for a service's layer in this process
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session")
def shared_service(tmp_path_factory):
    """On SQLite, for tests that are not about the catalog. It sweeps only when told to."""
    with ServiceProcess(tmp_path_factory.mktemp("service"), sweep_interval="30d") as service:
        yield service


@pytest.fixture
def tenant():
    return f"tenant-{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def service(shared_service):
    """What `cc` and `http` call. A suite that needs other settings overrides it."""
    return shared_service


@pytest.fixture
def cc(service, tenant):
    with service.client(tenant=tenant, retries=0) as client:
        yield client


@pytest.fixture
def http(service, tenant):
    return RawHttp(service.url, service.key, tenant)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session):
    """CI installs every server, so a skip there is a suite that silently did not run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("REQUIRE_ALL_TESTS") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
