"""Failing a service's Nth call to its catalog or a store."""

from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

import pytest

from coatcheck_app.catalog.database import CatalogError
from coatcheck_stores import StoreUnavailableError

_STORE_CALLS = ("read", "delete", "discard_unfinished", "read_marker", "swap_marker", "scan")


class Fault(NamedTuple):
    takes_effect: bool
    """The call happens, and its reply is lost."""
    then: Literal["recovery", "outage", "crash"]
    """Which later calls fail too: none, those to the same kind of server, or all."""


FAULTS = [Fault(takes_effect, then) for takes_effect in (False, True) for then in ("recovery", "outage", "crash")]


@contextmanager
def failing(service, step=None, fault=None):
    """Gives the names of the calls made so far."""
    calls, numbers, down = [], count(), set()

    def call(error, action, *arguments):
        calls.append(action.__name__)
        number = next(numbers)
        if number != step and error not in down:
            return action(*arguments)
        down.update({"recovery": (), "outage": [error], "crash": [CatalogError, StoreUnavailableError]}[fault.then])
        if number == step and fault.takes_effect:
            outcome = action(*arguments)
            if action.__name__ == "create":
                outcome.abort()
        raise error("an injected fault")

    def create_writer(create, *arguments):
        writer = call(StoreUnavailableError, create, *arguments)
        for name in ("write", "commit"):
            setattr(writer, name, partial(call, StoreUnavailableError, getattr(writer, name)))
        return writer

    with pytest.MonkeyPatch.context() as patch:
        for name in ("read", "write"):
            patch.setattr(service.database, name, partial(call, CatalogError, getattr(service.database, name)))
        for site in service.sites:
            patch.setattr(site.store, "create", partial(create_writer, site.store.create))
            for name in _STORE_CALLS:
                patch.setattr(site.store, name, partial(call, StoreUnavailableError, getattr(site.store, name)))
        yield calls
