"""An operator's commands. They take the service's settings and work on its catalog and stores, while it runs."""

import base64
import secrets
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Annotated

import typer

from coatcheck.errors import ConfigurationError, InvalidRequestError, UnavailableError
from coatcheck_app.cli import recovery
from coatcheck_app.cli.confirmation import Yes, confirm
from coatcheck_app.cli.options import Config, DataDir, Json, existing_catalog, existing_service, settings_from
from coatcheck_app.cli.output import progress_bar, show
from coatcheck_app.wording import count

app = typer.Typer()
app.add_typer(store := typer.Typer(no_args_is_help=True, help="Work on stores."), name="store")
app.add_typer(db := typer.Typer(no_args_is_help=True, help="Work on the catalog."), name="db")
app.add_typer(master_key := typer.Typer(no_args_is_help=True, help="Work on encryption at rest."), name="master-key")
app.add_typer(recovery.app)
db.command()(recovery.accept_restore)


@app.command()
def sweep(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    pause: Annotated[bool, typer.Option("--pause", help="Stop all deletion, on every replica.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Undo --pause.")] = False,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Delete what is past its undelete window, and abandoned uploads. A running service does this by itself."""
    from coatcheck_app.blobs.fencing import explain_pause
    from coatcheck_app.service import sweeping

    if dry_run + pause + resume > 1:
        raise InvalidRequestError("give only one of --dry-run, --pause and --resume")
    failures = []
    if pause or resume:  # it needs no store and no master key
        with existing_catalog(settings_from(config, data_dir)) as database:
            sweeping.set_paused(database, pause)
            show({"paused": (reason := explain_pause(database)) is not None}, as_json)
    else:
        with existing_service(config, data_dir) as service:
            show(report := sweeping.preview(service) if dry_run else sweeping.sweep(service), as_json)
            reason, failures = explain_pause(service.database), report.failures
    if reason and not pause:
        raise ConfigurationError(f"deletion is paused: {reason}")
    if failures:
        raise UnavailableError(failures[0])


@store.command()
def move(
    source: Annotated[str, typer.Option("--from", help="A store's name.")],
    target: Annotated[str, typer.Option("--to", help="A store's name.")],
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Move every payload to another store, verified, under live traffic. Run it again to resume."""
    from coatcheck_app.service import draining

    with existing_service(config, data_dir) as service, _move_progress() as progress:
        report = draining.drain(service, service.sites.named(source), service.sites.named(target), progress)
    show(report, as_json)
    if report.failures or report.remaining:
        cause = next(iter(report.failures), "new ones still go there: change the placement, and run this again")
        raise ConfigurationError(f"the move is not finished, with {report.remaining} payloads in {source!r}: {cause}")


def _move_progress() -> AbstractContextManager[Callable[[int, int], None]]:
    """A bar on a terminal. A job's log gets a line for each percent."""
    import structlog

    logged = -1

    def log(done: int, total: int) -> None:
        nonlocal logged
        if (percent := 100 * done // total if total else 100) > logged:
            logged = percent
            structlog.get_logger().info("moving", percent=percent, bytes=done, total_bytes=total)

    return progress_bar("move") if sys.stderr.isatty() else nullcontext(log)


@store.command(context_settings={"ignore_unknown_options": True})  # a store's name may start with "-"
def rewrite_marker(
    name: Annotated[str, typer.Argument(help="A store's name.")],
    yes: Yes = False,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Start again after a store, or its marker, is lost for good. `verify` then lists what went with it."""
    from coatcheck_app.blobs import registry

    def ask(expected: int) -> None:
        confirm(
            yes, f"The catalog has {count(expected, 'payload')} in {name!r}. Take those that are not there for lost"
        )

    settings = settings_from(config, data_dir)
    with existing_catalog(settings) as database:
        marker = registry.rewrite_marker(settings, database, name, ask)
    show({"store_id": marker.store_id, "catalog_id": marker.catalog_id}, as_json)


@db.command()
def upgrade(config: Config = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Create the catalog, or bring its schema up to date. `serve` does this by itself."""
    from coatcheck_app.catalog import migrating, urls

    with closing(urls.open_database(settings_from(config, data_dir).catalog_url)) as database:
        show({"schema": migrating.upgrade(database)}, as_json)


@db.command()
def copy(
    target: Annotated[str, typer.Option("--to", envvar="COATCHECK_COPY_TO", help="An empty database's URL.")],
    source: Annotated[str | None, typer.Option("--from", help="A catalog's URL. By default the service's.")] = None,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Copy the catalog to another database. The old one stops serving, so nothing is written to it and lost."""
    from coatcheck_app.catalog import copying, urls

    settings = settings_from(config, data_dir, database_url=source)
    with existing_catalog(settings) as old, closing(urls.open_database(target)) as new:
        show(copying.copy_catalog(old, new), as_json)


@db.command()
def reopen(config: Config = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Let a catalog serve again after `db copy`, if the copy is not going to be used."""
    from coatcheck_app.catalog import copying

    with existing_catalog(settings_from(config, data_dir)) as database:
        show({"reopened": copying.set_retired(database, False)}, as_json)


@master_key.command()
def new() -> None:
    """Print a new random master key."""
    print(base64.b64encode(secrets.token_bytes(32)).decode())


@master_key.command()
def rotate(config: Config = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Wrap every tenant's data key with the current master key. No blob is rewritten."""
    with existing_service(config, data_dir) as service:
        show({"rewrapped": service.rotate_master_key()}, as_json)
