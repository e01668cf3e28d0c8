"""An operator's commands for backups, and for a catalog that does not match its stores."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from coatcheck.errors import ConfigurationError, CorruptError, InvalidRequestError
from coatcheck.units import parse_duration
from coatcheck_app.cli.confirmation import Yes, at_terminal, confirm
from coatcheck_app.cli.options import Config, DataDir, Json, existing_service, settings_from
from coatcheck_app.cli.output import progress_bar, show
from coatcheck_app.wording import count, size

if TYPE_CHECKING:
    from coatcheck_app.service.core import Service
    from coatcheck_app.service.recovery import RecoveryReport
    from coatcheck_app.service.verifying import Finding
    from coatcheck_app.settings import Settings

app = typer.Typer()

_UNSEALED = "Any that version 0.1.0 wrote are payloads, which only a backup of the catalog can bring back."
_KeepFor = Annotated[
    str | None, typer.Option(help="Keep each payload at least this long. By default, the default TTL.")
]


@app.command()
def backup(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new folder, or an earlier backup to bring up to date.")
    ],
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Copy the SQLite catalog and the store, under live traffic, into a folder that can be served."""
    from coatcheck_app.service.backup import back_up

    with existing_service(config, data_dir) as service, progress_bar("backup") as progress:
        report = back_up(service, folder.expanduser().absolute(), progress)
    show(report, as_json)
    if report.failures:
        raise CorruptError(f"the backup lacks {count(len(report.failures), 'payload')}: {report.failures[0]}")


@app.command()
def verify(
    read_data: Annotated[bool, typer.Option("--read-data", help="Also read and hash every blob.")] = False,
    purge: Annotated[bool, typer.Option("--purge", help="List the unknown blobs, ask, and delete them.")] = False,
    yes: Yes = False,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Compare the catalog with the stores. Fails if a held payload is lost, or the catalog lacks one."""
    from coatcheck_app.service import verifying

    with existing_service(config, data_dir) as service:
        with progress_bar("verify") as progress:
            report = verifying.verify(service, read_data, progress)
        show(report, as_json)
        if purge and report.purgeable:
            _confirm_purge(report.purgeable, yes)
            print(f"Purged {count(verifying.purge(service, report.purgeable), 'object')}.", file=sys.stderr)
        elif purge:
            print("Nothing was purged: no unknown object is named like a blob.", file=sys.stderr)
    if report.lost:
        raise CorruptError(f"missing, damaged or unreadable: {count(report.lost, 'payload')}")
    if report.recoverable:
        raise CorruptError(f"the catalog lacks {count(report.recoverable, 'payload')}: run `coatcheck recover`")


def _confirm_purge(findings: "list[Finding]", yes: bool) -> None:
    unknown = f"{count(len(findings), 'unknown object')}, {size(sum(finding.size for finding in findings))}"
    if not (yes or at_terminal()):
        raise InvalidRequestError(f"there is no terminal to ask at: to delete {unknown}, add --yes. {_UNSEALED}")
    confirm(yes, f"Delete {unknown}, for good", lambda: _UNSEALED)


@app.command()
def recover(
    keep_for: _KeepFor = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    config: Config = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Adopt every blob that the catalog lacks, and make a new catalog if there is none. It only adds."""
    from coatcheck_app.service import recovery

    settings = settings_from(config, data_dir)
    seconds = _seconds(keep_for, settings)
    with _service_even_if_lost(settings, dry_run) as service, progress_bar("recover") as progress:
        report = recovery.recover(service, seconds, progress, dry_run)
    _show_recovery(report, as_json)


def accept_restore(
    keep_for: _KeepFor = None, yes: Yes = False, config: Config = None, data_dir: DataDir = None, as_json: Json = False
) -> None:
    """Make this catalog the real one after a restore, failover or copy: recover, keep everything, resume deletion."""
    from coatcheck_app.blobs.fencing import explain_pause
    from coatcheck_app.service import recovery

    with existing_service(config, data_dir) as service:
        seconds = _seconds(keep_for, service.settings)
        if doomed := recovery.count_doomed(service):
            waiting = f"Erasures or moves in {service.database} have left {count(doomed, 'blob')} to delete for good."
            confirm(yes, "Accept this catalog as the real one", lambda: waiting)
        with progress_bar("recover") as progress:
            report = recovery.accept_restore(service, seconds, progress)
        if reason := explain_pause(service.database):
            print(f"Deletion is still paused: {reason}.", file=sys.stderr)
    _show_recovery(report, as_json)


def _seconds(keep_for: str | None, settings: "Settings") -> float:
    return settings.default_ttl if keep_for is None else parse_duration(keep_for)


def _show_recovery(report: "RecoveryReport", as_json: bool) -> None:
    show(report, as_json)
    if report.unsealed:
        print(f"Not recovered: {count(report.unsealed, 'blob')} with no trailer. {_UNSEALED}", file=sys.stderr)
    if report.failed:
        raise CorruptError(
            f"all else is done, but {count(report.failed, 'object')} could not be read: {report.failures[0]}"
        )


@contextmanager
def _service_even_if_lost(settings: "Settings", dry_run: bool) -> Iterator["Service"]:
    """On a new catalog, if there is none or it has never been used. A dry run makes that in a scratch folder."""
    from pydantic import SecretStr

    from coatcheck_app.blobs import registry
    from coatcheck_app.catalog import identity, migrating, urls
    from coatcheck_app.service.core import Service

    with ExitStack() as opened:
        database = opened.enter_context(closing(urls.open_database(settings.catalog_url)))
        if not (database.exists() and migrating.upgrade(database) and database.read(identity.known_stores)):
            if not (markers := registry.read_markers(settings)):
                raise ConfigurationError(
                    f"there is no catalog at {database}, and no store has a marker: "
                    "give this command the service's own settings"
                )
            if dry_run:
                scratch = f"sqlite:///{opened.enter_context(TemporaryDirectory())}/catalog.db"
                settings = settings.model_copy(update={"database_url": SecretStr(scratch)})
                database = opened.enter_context(closing(urls.open_database(scratch)))
            migrating.upgrade(database)
            registry.succeed_lost_catalog(settings, database, markers)
        yield opened.enter_context(Service(settings))
