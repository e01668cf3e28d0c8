"""Warnings for a call that named holds, or a tenant, that do not exist.

A hold that has ended counts as existing until it is purged, so a repeated release gets no warning.
Only a key that may read is told which names do exist.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from coatcheck.names import MAX_HOLDS_A_CALL
from coatcheck_app.catalog import holds, payloads, usage
from coatcheck_app.catalog.holds import HoldKey, NameRange, Selection
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import holding
from coatcheck_app.service.access import Caller
from coatcheck_app.service.core import Service

_MOST_NAMED = 20
_EVEN_ENDED = -1


def consumer(service: Service, caller: Caller, tenant: str, message_hold: str | None, name: str) -> str | None:
    """If the message has no such consumer. Once all of its holds are purged, nothing is left to release."""
    if message_hold is None:
        return f"the message has no consumer {name!r}: it was sent without consumers"

    def consumers(session: Session) -> set[str]:
        found, below = set[str](), Selection([NameRange.below(message_hold)])
        for child in _children(session, tenant, message_hold, MAX_HOLDS_A_CALL):
            for row in holds.page(session, tenant, below, HoldKey(child, ""), 1, _EVEN_ENDED):
                found.update([child.rpartition("/")[2]], filter(None, (row.all_consumers or "").split("/")))
        return found

    known = service.database.read(consumers)
    if not known or name in known:
        return None
    return f"the message has no consumer {name!r}{_listed(caller, 'its consumers are', known)}"


def on_payloads(
    service: Service, caller: Caller, tenant: str, digests: Collection[str], names: Sequence[str]
) -> str | None:
    """If the payloads are unknown, or one of the names is on none of them, unless they have all gone."""

    def explain(session: Session) -> str | None:
        found = [payload for each in digests if (payload := payloads.find(session, tenant, each))]
        if digests and not found:
            return f"tenant {tenant!r} has no such payload, so nothing was released"
        missing = [
            name for name in names if not any(holds.is_known(session, tenant, HoldKey(name, each)) for each in digests)
        ]
        if not missing or (held := next((payload for payload in found if payload.held), None)) is None:
            return None
        others = [row.name for row in holds.live_on(session, held, _MOST_NAMED + 1) if not row.name.startswith("/")]
        quoted = " or ".join(map(repr, sorted(missing)))
        return f"the payload has no hold {quoted}{_listed(caller, 'its holds are', others)}"

    return service.database.read(explain)


def selection(service: Service, caller: Caller, tenant: str, asked: Selection) -> str | None:
    """If no hold of the tenant is in the selection."""

    def exists(chosen: Selection) -> bool:
        return bool(holding.selected_keys(service, tenant, chosen, None, 1, _EVEN_ENDED))

    if exists(asked):
        return None
    path = None if asked.ranges is holding.EVERY_NAME else asked.ranges[0].low
    if path is not None and not exists(Selection(asked.ranges)):
        nearest = service.database.read(partial(_nearest, tenant=tenant, path=path))
        return f"no hold of tenant {tenant!r} matches {path!r}{_listed(caller, 'there are holds at or under', nearest)}"
    known = service.database.read(partial(holds.consumers, tenant=tenant, limit=_MOST_NAMED + 1))
    scope = "" if path is None else f" that matches {path!r}"
    return (
        f"the consumer {asked.consumer!r} has no hold{scope} in tenant {tenant!r}"
        f"{_listed(caller, 'the consumers with holds are', known)}"
    )


def tenant(service: Service, name: str) -> str | None:
    known = service.database.read(partial(usage.has_stored, tenant=name))
    return None if known else f"tenant {name!r} has never stored anything here"


def _nearest(session: Session, tenant: str, path: str) -> set[str]:
    """The names one level below the longest leading part of the path that has any."""
    while not (found := _children(session, tenant, path, _MOST_NAMED + 1)) and path:
        path = path.rpartition("/")[0]
    return found


def _children(session: Session, tenant: str, parent: str, limit: int) -> set[str]:
    """Names and prefixes one segment below `parent`, with one step through the index for each."""
    below = Selection([NameRange.below(parent)] if parent else holding.EVERY_NAME)
    found, after, depth = set[str](), None, parent.count("/") + 2 if parent else 1
    while len(found) < limit and (rows := holds.page(session, tenant, below, after, 1, _EVEN_ENDED)):
        found.add(child := "/".join(rows[0].name.split("/")[:depth]))
        after = HoldKey((NameRange.exactly if child == rows[0].name else NameRange.below)(child).high, "")
    return found


def _listed(caller: Caller, lead: str, names: Iterable[str]) -> str:
    if "read" not in caller.key.scopes or not (ordered := sorted(names)):
        return ""
    return f"; {lead} {', '.join(map(repr, ordered[:_MOST_NAMED]))}{' and more' * (len(ordered) > _MOST_NAMED)}"
