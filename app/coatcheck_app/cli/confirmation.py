"""Asking before something is destroyed."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from coatcheck.errors import DeniedError

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def confirm(yes: bool, action: str, describe: Callable[[], str] = str) -> None:
    """At a terminal, say what would be destroyed and go on only after a yes. Scripts are not asked."""
    if yes or not at_terminal():
        return
    with suppress(DeniedError):  # a key may be able to destroy what it cannot read
        if description := describe():
            print(description, file=sys.stderr)
    typer.confirm(f"{action}?", abort=True, err=True)
