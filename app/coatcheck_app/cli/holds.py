"""Commands on holds."""

from collections import Counter
from functools import partial
from itertools import islice
from typing import Annotated

import typer

from coatcheck import Client
from coatcheck.errors import InvalidRequestError, LockedError, NotFoundError
from coatcheck.replies import Released, Renewed
from coatcheck_app.cli.confirmation import Yes, confirm
from coatcheck_app.cli.looking import paged
from coatcheck_app.cli.options import Json, Locked, Tenant, Ttl, Url, connect, read_envelope, read_target
from coatcheck_app.cli.output import show
from coatcheck_app.wording import count

app = typer.Typer()
_MOST_COUNTED, _MOST_SHOWN = 100_000, 10

_EnvelopeFile = Annotated[str | None, typer.Argument(metavar="[ENVELOPE_FILE]", help="- is standard input.")]
_Names = Annotated[list[str] | None, typer.Option("--name", "--hold", help="A hold's name. Repeat it for more.")]
_Prefixes = Annotated[list[str] | None, typer.Option("--prefix", help="Whole leading segments of hold names.")]


@app.command()
def hold(
    envelope_file: _EnvelopeFile = None,
    names: _Names = None,
    prefixes: _Prefixes = None,
    ttl: Ttl = None,
    locked: Locked = False,
    tenant: Tenant = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Keep an envelope's payloads. With no envelope, renew the holds with a name or prefix."""
    client = connect(url, tenant)
    if envelope_file is not None and not prefixes:
        show(client.hold(read_envelope(envelope_file), names, ttl=ttl, locked=locked), as_json)
    elif envelope_file is None and ttl is not None and not locked and (names or prefixes):
        counts = {
            (name, prefix): client.renew_holds(ttl=ttl, name=name, prefix=prefix).renewed
            for name, prefix in _one_at_a_time(names, prefixes)
        }
        if missed := [name or prefix for (name, prefix), count in counts.items() if not count]:
            raise NotFoundError(f"no hold matches {' or '.join(map(repr, missed))}, so none of those was renewed")
        show(Renewed(renewed=sum(counts.values())), as_json)
    else:
        raise InvalidRequestError("give an envelope file, or else --ttl with --name or --prefix")


@app.command()
def release(
    envelope_file: _EnvelopeFile = None,
    names: _Names = None,
    prefixes: _Prefixes = None,
    consumers: Annotated[list[str] | None, typer.Option("--consumer", help="One of the envelope's consumers.")] = None,
    yes: Yes = False,
    tenant: Tenant = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """End a hold on an envelope's payloads. With no envelope, end it on every payload."""
    client = connect(url, tenant)
    if envelope_file is not None and not prefixes and (names or consumers):
        envelope = read_envelope(envelope_file)
        outcomes = [client.release(envelope, name, consumer=each) for name, each in _one_at_a_time(names, consumers)]
    elif envelope_file is None and not consumers and (names or prefixes):
        calls = _one_at_a_time(names, prefixes)
        confirm(yes, "Release them", lambda: "\n".join(_describe_holds(client, *each) for each in calls))
        outcomes = [client.release_holds(name=name, prefix=prefix) for name, prefix in calls]
    else:
        raise InvalidRequestError("give an envelope file with --name or --consumer, or else --name or --prefix")
    released = Released(released=sum(each.released for each in outcomes), locked=sum(each.locked for each in outcomes))
    show(released, as_json)
    if released.locked:
        raise LockedError(f"{released.locked} holds stay, as they are locked")


@app.command()
def undelete(
    target: Annotated[str | None, typer.Argument(metavar="[ENVELOPE_FILE|DIGEST]", help="- is standard input.")] = None,
    prefix: Annotated[str | None, typer.Option(help="Undo the release or expiry of the holds under it.")] = None,
    since: Annotated[str | None, typer.Option(help="What ended since then: 2h, or 2027-01-05T10:00Z.")] = None,
    ttl: Annotated[str | None, typer.Option(help="Keep for at least this long. By default, the default TTL.")] = None,
    tenant: Tenant = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Bring back payloads that expired or were released, with the holds that they had."""
    client = connect(url, tenant)
    outcome = client.undelete(None if target is None else read_target(target), prefix=prefix, since=since, ttl=ttl)
    if prefix is not None and not outcome.undeleted and not client.list_holds(prefix=prefix, limit=1).items:
        raise NotFoundError(f"no hold under {prefix!r} can be brought back: check the prefix and the tenant")
    show(outcome, as_json)


def _describe_holds(client: Client, name: str | None, prefix: str | None) -> str:
    holds = islice(paged(partial(client.list_holds, name=name, prefix=prefix, limit=1000)), _MOST_COUNTED)
    names = Counter(hold.name for hold in holds if hold.released_at is None)
    total = f"{'at least ' if names.total() == _MOST_COUNTED else ''}{count(names.total(), 'hold')}"
    lines = [f"{number:>11,}  {each}" for each, number in names.most_common(_MOST_SHOWN)]
    return "\n".join([f"{name or prefix!r} matches {total}", *lines, *["        ..."] * (len(names) > _MOST_SHOWN)])


def _one_at_a_time(names: list[str] | None, others: list[str] | None) -> list[tuple[str | None, str | None]]:
    """The two arguments of each call, of which one is given."""
    return [
        *((name, None) for name in dict.fromkeys(names or ())),
        *((None, each) for each in dict.fromkeys(others or ())),
    ]
