"""`coatcheck keys`: through the service if one is named, and otherwise in the catalog itself."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from coatcheck.replies import KeyInfo, NewKey, Page
from coatcheck_app.cli.confirmation import Yes, confirm
from coatcheck_app.cli.looking import paged
from coatcheck_app.cli.options import Config, DataDir, Json, Url, connect, existing_catalog, settings_from
from coatcheck_app.cli.output import outline, show

app = typer.Typer(
    no_args_is_help=True,
    help="Manage API keys: through the service if its URL or a key is set, and otherwise in its catalog.",
)


class _Keys(NamedTuple):
    create: Callable[..., NewKey]
    page: Callable[..., Page[KeyInfo]]
    revoke: Callable[[str], KeyInfo]


@contextmanager
def _keys(url: str | None, config: Path | None, data_dir: Path | None) -> Iterator[_Keys]:
    if url or (not (config or data_dir) and (os.environ.get("COATCHECK_URL") or os.environ.get("COATCHECK_KEY"))):
        client = connect(url, None)
        yield _Keys(client.create_key, client.list_keys, client.revoke_key)
        return
    from coatcheck_app.service import keys

    with existing_catalog(settings_from(config, data_dir)) as database:
        yield _Keys(
            partial(keys.create, database, None),
            partial(keys.page, database, None),
            partial(keys.revoke, database, None),
        )


@app.command()
def create(
    tenant: Annotated[list[str], typer.Option(help="Repeat it for more, or give '*' for all.")],
    scope: Annotated[list[str], typer.Option(help="read, write or admin. Repeat it, or use commas, for more.")],
    name: Annotated[str | None, typer.Option(help="A note on what the key is for.")] = None,
    url: Url = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Print a new key. It is shown this once."""
    scopes = [each.strip().lower() for given in scope for each in given.split(",")]
    with _keys(url, config, data_dir) as keys:
        key = keys.create(tenants=tenant, scopes=scopes, name=name)
    show(key if as_json else [key.key], as_json)


@app.command("list")
def list_keys(url: Url = None, config: Config = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """List the keys, without their secrets."""
    with _keys(url, config, data_dir) as keys:
        show(_all(keys), as_json)


@app.command()
def revoke(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="As `keys list` shows it.")],
    yes: Yes = False,
    url: Url = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """End a key at once."""
    with _keys(url, config, data_dir) as keys:
        confirm(yes, "Revoke it, and the URLs that it signed, for good", lambda: _describe(keys, key_id))
        show(keys.revoke(key_id), as_json)


def _all(keys: _Keys) -> list[KeyInfo]:
    return list(paged(partial(keys.page, cursor=None, limit=1000)))


def _describe(keys: _Keys, key_id: str) -> str:
    found = next((key for key in _all(keys) if key.id == key_id), None)
    return "There is no key with that id." if found is None else "\n".join(outline(found.model_dump(mode="json"), ""))
