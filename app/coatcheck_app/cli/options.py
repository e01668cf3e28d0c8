"""Options that several commands take, and what they open."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from coatcheck import Client, Envelope
from coatcheck.envelope import MAX_ENVELOPE_SIZE
from coatcheck.errors import ConfigurationError, InvalidRequestError
from coatcheck.names import is_digest

if TYPE_CHECKING:
    from coatcheck_app.catalog.database import Database
    from coatcheck_app.service.core import Service
    from coatcheck_app.settings import Settings

Url = Annotated[str | None, typer.Option("--url", help="The service. By default COATCHECK_URL, or the local one.")]
Tenant = Annotated[str | None, typer.Option("--tenant", help="By default the envelope's, or the key's own.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Ttl = Annotated[str | None, typer.Option("--ttl", help="Keep for at least this long: 90s, 15m, 12h, 30d or never.")]
Locked = Annotated[bool, typer.Option("--locked", help="The named holds cannot be released. Needs the admin scope.")]
Config = Annotated[Path | None, typer.Option("--config", help="A TOML file of settings. By default COATCHECK_CONFIG.")]
DataDir = Annotated[Path | None, typer.Option("--data-dir", help="The service's folder.")]
EnvelopeFile = Annotated[str, typer.Argument(metavar="ENVELOPE_FILE", help="- is standard input.")]
Target = Annotated[str, typer.Argument(metavar="ENVELOPE_FILE|DIGEST", help="- is standard input.")]


def connect(url: str | None, tenant: str | None) -> Client:
    if any(name.startswith("OTEL_") for name in os.environ):
        _export_spans()
    logging.getLogger("coatcheck.client").disabled = True  # commands fail with what it would log
    # Whoever runs a command has chosen its envelope, so the envelope may name any tenant of the key.
    return Client(url, tenant=tenant, tenants=() if tenant else "*", retries=3)


def _export_spans() -> None:
    from coatcheck_app import tracing

    if (provider := tracing.provider("coatcheck-cli")) is not None:
        from opentelemetry import trace

        trace.set_tracer_provider(provider)


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise OSError("standard input is closed")
    return sys.stdin.buffer


def read_input(source: str) -> bytes:
    with nullcontext(standard_input()) if source == "-" else open(source, "rb") as file:
        return file.read(MAX_ENVELOPE_SIZE + 1)


def read_envelope(source: str) -> Envelope:
    """The envelope in a file, which may have a queue's whole message."""
    from coatcheck.finding import envelope_in

    if is_digest(source) and not os.path.exists(source):
        raise InvalidRequestError("this command takes a file with an envelope, and not a digest")
    return envelope_in(read_input(source))


def read_target(target: str) -> Envelope | str:
    return target if is_digest(target) else read_envelope(target)


def settings_from(config: Path | None, data_dir: Path | None, **flags: object) -> "Settings":
    from coatcheck_app.logs import configure_logging
    from coatcheck_app.settings import load_settings

    configure_logging()
    return load_settings(config, data_dir=data_dir, **flags)


@contextmanager
def existing_catalog(settings: "Settings") -> Iterator["Database"]:
    from coatcheck_app.catalog.migrating import upgrade
    from coatcheck_app.catalog.urls import open_database

    with closing(open_database(settings.catalog_url)) as database:
        if not database.exists():
            raise ConfigurationError(f"there is no catalog at {database}: give this command the service's own settings")
        upgrade(database)
        yield database


@contextmanager
def existing_service(config: Path | None, data_dir: Path | None) -> Iterator["Service"]:
    """The catalog and stores themselves, beside any running service."""
    from coatcheck_app.service.core import Service
    from coatcheck_app.service.upkeep import keeping_leases

    settings = settings_from(config, data_dir)
    with existing_catalog(settings), Service(settings) as service, keeping_leases(service):
        yield service
