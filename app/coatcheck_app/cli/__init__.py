"""The `coatcheck` command. Each command imports what it needs when it runs, so that `put` starts quickly."""

import io
import os
import sys
from contextlib import suppress
from typing import Annotated

import typer

from coatcheck import __version__
from coatcheck.errors import CoatcheckError
from coatcheck_app.cli import payloads


def _application(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, help="Check large payloads in and out.")
    app.callback()(_options)
    if arguments[:1] in (["put"], ["get"]):  # scripts run these in loops, and Typer builds every command that it has
        app.add_typer(payloads.app)
        return app
    from coatcheck_app.cli import holds, keys, looking, operations, serving

    for commands in (serving, payloads, looking, holds, operations):
        app.add_typer(commands.app)
    app.add_typer(keys.app, name="keys")
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    if sys.stdout is None and context.invoked_subcommand != "serve":  # an envelope or a key would be lost
        raise OSError("standard output is closed")


def main() -> None:
    """A failure is one line on standard error, and a status that is not zero."""
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a character of some name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(_application(sys.argv[1:])(standalone_mode=False))
    except CoatcheckError as error:
        _fail(f"{error.code}: {error}", 1)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except typer.Abort:
        _fail("stopped", 130)


def _fail(message: str, status: int) -> None:
    if message:
        print("coatcheck:", *message.split(), file=sys.stderr)
    if sys.stdout is not None:
        with suppress(OSError):  # or Python would flush it again at exit, and report that too
            sys.stdout.close()
    sys.exit(status)
