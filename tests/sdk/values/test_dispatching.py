import pytest

from coatcheck import Dispatcher
from coatcheck.errors import TenantMismatchError


def test_a_tenant_that_the_control_fields_contradict_is_refused(shared_service):
    with shared_service.client(tenants="*") as client, pytest.raises(TenantMismatchError, match="globex"):
        Dispatcher(client, None).wrap(1, tenant="acme", control={"pipeline": {"tenant": "globex"}})


async def later(value):
    return value


def lazily(value):
    yield value


@pytest.mark.parametrize("handler", [later, lazily])
def test_a_handler_that_would_run_outside_its_routes_tenant_is_refused(shared_service, handler):
    with shared_service.client(tenants="*") as client:
        dispatcher = Dispatcher(client, lambda route: handler)
        with pytest.raises(TypeError, match="outside tenant 'acme'"):
            dispatcher.dispatch(dispatcher.wrap(1, tenant="acme"))


def test_a_generator_may_handle_a_message_of_the_clients_own_tenant(cc):
    dispatcher = Dispatcher(cc, lambda route: lazily)
    assert list(dispatcher.dispatch(dispatcher.wrap(1))) == [1]
