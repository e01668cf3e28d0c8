"""Commands that tell what is stored, and what became of it."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from coatcheck.errors import InvalidRequestError
from coatcheck.names import is_digest
from coatcheck_app.cli.options import Json, Target, Tenant, Url, connect, read_envelope
from coatcheck_app.cli.output import show, show_each, write_lines

if TYPE_CHECKING:
    from coatcheck.replies import Page

app = typer.Typer()


@app.command()
def inspect(target: Target = "-", tenant: Tenant = None, url: Url = None, as_json: Json = False) -> None:
    """Say what became of a payload. Takes an envelope, a whole SQS or SNS message, or a digest."""
    from coatcheck_app.cli import inspection

    if is_digest(target):
        found = inspection.of_digest(connect(url, tenant), target)
    else:
        envelope = read_envelope(target)
        found = inspection.of_envelope(connect(url, tenant or envelope.tenant), envelope)
    if as_json:
        show(found.document(), as_json)
    else:
        write_lines(found.lines())


@app.command(context_settings={"ignore_unknown_options": True})  # a hold's name may start with "-"
def ls(
    prefix: Annotated[str | None, typer.Argument(help="List the holds with this name, or under it.")] = None,
    holds: Annotated[bool, typer.Option("--holds", help="List all named holds, instead of payloads.")] = False,
    consumer: Annotated[str | None, typer.Option(help="List this consumer's holds.")] = None,
    limit: Annotated[int | None, typer.Option(help="At most this many. By default all.")] = None,
    tenant: Tenant = None,
    url: Url = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """List held payloads, or holds by prefix or consumer."""
    from coatcheck_app.cli import phrasing

    if limit is not None and limit < 1:
        raise InvalidRequestError("--limit is at least 1")
    client, size = connect(url, tenant), min(limit or 1000, 1000)
    if prefix and re.fullmatch("-[^/]+", prefix) and not client.list_holds(prefix=prefix, limit=1).items:
        raise typer.BadParameter(f"{prefix} is not an option of ls, and no hold is under that name")
    if holds or prefix is not None or consumer is not None:
        rows = paged(partial(client.list_holds, prefix=prefix, consumer=consumer, limit=size))
        show_each(islice(rows, limit), phrasing.hold_row, as_json)
    else:
        show_each(islice(paged(partial(client.list_payloads, limit=size)), limit), phrasing.payload_row, as_json)


@app.command()
def stats(
    tenant: Annotated[str | None, typer.Option(help="By default every tenant of the key.")] = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Sum up what is stored, what is saved, and what expires when."""
    from coatcheck_app.cli import phrasing

    found = connect(url, tenant).stats()
    if as_json:
        show(found, as_json)
    else:
        write_lines(phrasing.overview(found))


def paged(fetch: "Callable[..., Page[Any]]") -> Iterator[Any]:
    yield from (page := fetch()).items
    while page.cursor:
        yield from (page := fetch(cursor=page.cursor)).items
