"""Commands on one payload."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from coatcheck import Client, Envelope, jsontext
from coatcheck.errors import InvalidRequestError, LockedError, NotFoundError
from coatcheck.payloads import is_forwarded
from coatcheck_app.cli.confirmation import Yes, confirm
from coatcheck_app.cli.options import (
    EnvelopeFile,
    Json,
    Locked,
    Target,
    Tenant,
    Ttl,
    Url,
    connect,
    read_envelope,
    read_target,
    standard_input,
)
from coatcheck_app.cli.output import progress_bar, show

app = typer.Typer()


@app.command()
def put(
    file: Annotated[str, typer.Argument(help="- is standard input.")] = "-",
    ttl: Ttl = None,
    hold: Annotated[list[str] | None, typer.Option(help="A named hold to place, instead of the TTL hold.")] = None,
    consumer: Annotated[list[str] | None, typer.Option(help="Hold until this consumer releases.")] = None,
    locked: Locked = False,
    content_type: Annotated[str | None, typer.Option()] = None,
    control: Annotated[str | None, typer.Option(help="The envelope's control fields, as JSON.")] = None,
    routing: Annotated[str | None, typer.Option(help="The envelope's routing, as JSON.")] = None,
    skip_existing: Annotated[bool, typer.Option("--skip-existing", help="Don't send what the service has.")] = False,
    tenant: Tenant = None,
    url: Url = None,
    as_json: Annotated[bool, typer.Option("--json", help="The envelope is JSON in any case.")] = False,
) -> None:
    """Check a file in, and print its envelope."""
    with progress_bar("put", None if file == "-" else Path(file).stat().st_size or None) as progress:
        envelope = connect(url, tenant).put(
            standard_input() if file == "-" else Path(file),
            ttl=ttl,
            hold=hold,
            consumers=consumer,
            locked=locked,
            content_type=content_type,
            control=_json_option("--control", control),
            routing=_json_option("--routing", routing),
            skip_existing=skip_existing,
            progress=progress,
        )
    # ASCII, because PowerShell decodes redirected output by its code page.
    sys.stdout.buffer.write(json.dumps(envelope.to_dict(), separators=(",", ":")).encode() + b"\n")
    sys.stdout.buffer.flush()


@app.command()
def get(
    envelope_file: EnvelopeFile = "-",
    output: Annotated[str, typer.Option("--output", "-o", help="Written whole or not at all.")] = "-",
    field: Annotated[str, typer.Option(help="A JSON Pointer to one field of the value.")] = "",
    tenant: Tenant = None,
    url: Url = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --output, say what was written.")] = False,
) -> None:
    """Check a payload out, verified, to a file or standard output."""
    envelope = read_envelope(envelope_file)
    on_screen = output == "-" and sys.stdout.isatty()  # the bar would wipe out the payload's last line
    size = None if field or is_forwarded(envelope.payload) else envelope.payload.size
    with progress_bar("get", size, hidden=on_screen) as progress:
        connect(url, tenant).download(
            envelope, sys.stdout.buffer if output == "-" else output, field=field, progress=progress
        )
    sys.stdout.buffer.flush()
    if as_json and output != "-":
        show({"path": output, "size": Path(output).stat().st_size}, as_json)


@app.command()
def sign(
    target: Target = "-",
    ttl: Annotated[str, typer.Option(help="How long the URL works.")] = "15m",
    tenant: Tenant = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Print a short-lived URL that reads one payload without a key."""
    signed = connect(url, tenant).signed_url(read_target(target), ttl=ttl)
    show(signed if as_json else [signed.url], as_json)


@app.command()
def erase(
    target: Annotated[str | None, typer.Argument(metavar="[ENVELOPE_FILE|DIGEST]")] = None,
    whole_tenant: Annotated[str | None, typer.Option(metavar="TENANT", help="Erase all of its payloads.")] = None,
    yes: Yes = False,
    tenant: Tenant = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Delete a message's payloads, or a tenant's, now and for good. Fails if a locked hold keeps any."""
    client = connect(url, tenant)
    if target is not None and whole_tenant is None:
        payload = read_target(target)
        confirm(yes, "Erase for good, with no undelete", lambda: _describe_payloads(client, payload))
        erased = client.erase(payload)
    elif whole_tenant is not None and target is None and tenant in (None, whole_tenant):
        confirm(
            yes,
            f"Erase tenant {whole_tenant!r} for good, with no undelete",
            lambda: _describe_tenant(url, whole_tenant),
        )
        erased = client.erase_tenant(whole_tenant)
    else:
        raise InvalidRequestError("give either a payload, or --whole-tenant and no other tenant")
    if erased.warning:
        raise NotFoundError(erased.warning)
    show(erased, as_json)
    if erased.locked:
        raise LockedError(f"{erased.locked} payloads stay, under locked holds")


def _describe_payloads(client: Client, target: Envelope | str) -> str:
    from coatcheck_app.cli import inspection

    if isinstance(target, str):
        return "\n".join(inspection.of_digest(client, target).payload_lines()).strip()
    with client.context(tenant=target.tenant):
        return "\n".join(inspection.of_envelope(client, target).payload_lines()).strip()


def _describe_tenant(url: str | None, tenant: str) -> str:
    from coatcheck_app.cli.phrasing import amount

    stats = connect(url, tenant).stats()
    return f"Tenant {tenant!r} has {amount(stats)}, and in the undelete window {amount(stats.undelete_window)}."


def _json_option(name: str, text: str | None) -> Any:
    try:
        return None if text is None else jsontext.load(text)
    except ValueError as error:
        raise InvalidRequestError(f"{name} is not JSON: {error}") from None
