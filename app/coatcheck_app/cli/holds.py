"""Commands on holds."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Annotated, Any

import typer

from coatcheck import Client
from coatcheck.errors import InvalidRequestError, LockedError, NotFoundError
from coatcheck.replies import Change, Released, Renewed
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
_Consumers = Annotated[list[str] | None, typer.Option("--consumer", help="A consumer's name. Repeat it for more.")]


@app.command()
def hold(
    envelope_file: _EnvelopeFile = None,
    names: _Names = None,
    prefixes: _Prefixes = None,
    consumers: _Consumers = None,
    ttl: Ttl = None,
    locked: Locked = False,
    tenant: Tenant = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Keep an envelope's payloads. With no envelope, renew the holds with a name, prefix or consumer."""
    client = connect(url, tenant)
    if envelope_file is not None and not (prefixes or consumers):
        show(client.hold(read_envelope(envelope_file), names, ttl=ttl, locked=locked), as_json)
    elif envelope_file is None and ttl is not None and not locked and (names or prefixes or consumers):
        outcomes = [client.renew_holds(ttl=ttl, **each) for each in _selections(names, prefixes, consumers)]
        _require_matches(outcomes)
        show(Renewed(renewed=sum(each.renewed for each in outcomes)), as_json)
    else:
        raise InvalidRequestError("give an envelope file, or else --ttl with --name, --prefix or --consumer")


@app.command()
def release(
    envelope_file: _EnvelopeFile = None,
    names: _Names = None,
    prefixes: _Prefixes = None,
    consumers: _Consumers = None,
    yes: Yes = False,
    tenant: Tenant = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """End a hold on an envelope's payloads. With no envelope, end it on every payload."""
    client = connect(url, tenant)
    if envelope_file is not None and not prefixes and (names or consumers):
        envelope = read_envelope(envelope_file)
        outcomes = [client.release(envelope, **each) for each in _each("name", names) + _each("consumer", consumers)]
    elif envelope_file is None and (names or prefixes):
        selections = _selections(names, prefixes, consumers)
        confirm(yes, "Release them", lambda: "\n".join(_describe_holds(client, each) for each in selections))
        outcomes = [client.release_holds(**each) for each in selections]
    else:
        raise InvalidRequestError("give an envelope file with --name or --consumer, or else --name or --prefix")
    _require_matches(outcomes)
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
    _require_matches([outcome])
    if prefix is not None and not outcome.undeleted and not client.list_holds(prefix=prefix, limit=1).items:
        raise NotFoundError(f"no hold under {prefix!r} can be brought back: check the prefix and the tenant")
    show(outcome, as_json)


def _describe_holds(client: Client, selection: dict[str, Any]) -> str:
    holds = islice(paged(partial(client.list_holds, **selection, limit=1000)), _MOST_COUNTED)
    names = Counter(hold.name for hold in holds if hold.released_at is None)
    total = f"{'at least ' if names.total() == _MOST_COUNTED else ''}{count(names.total(), 'hold')}"
    lines = [f"{number:>11,}  {each}" for each, number in names.most_common(_MOST_SHOWN)]
    asked = " with consumer ".join(map(repr, selection.values()))
    return "\n".join([f"{asked} matches {total}", *lines, *["        ..."] * (len(names) > _MOST_SHOWN)])


def _require_matches(outcomes: Sequence[Change]) -> None:
    if warnings := [each.warning for each in outcomes if each.warning]:
        raise NotFoundError("; ".join(warnings))


def _selections(
    names: list[str] | None, prefixes: list[str] | None, consumers: list[str] | None
) -> list[dict[str, Any]]:
    """The arguments of each call: every name or prefix, with every consumer."""
    paths = _each("name", names) + _each("prefix", prefixes)
    return [path | consumer for path in paths or [{}] for consumer in _each("consumer", consumers) or [{}]]


def _each(argument: str, values: list[str] | None) -> list[dict[str, Any]]:
    return [{argument: value} for value in dict.fromkeys(values or ())]
