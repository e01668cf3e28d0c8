"""Checking bytes out: into memory, as a file object, or to disk."""

import errno
import io
import os
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import IO

from coatcheck import pointers
from coatcheck.client.batches import BatchResult, each
from coatcheck.client.files import AsyncPayloadFile
from coatcheck.client.session import Session
from coatcheck.client.sources import Progress
from coatcheck.client.transfers import Transfer
from coatcheck.durable import replacing
from coatcheck.envelope import Envelope, EnvelopeLike
from coatcheck.errors import InvalidRequestError
from coatcheck.payloads import RefPayload
from coatcheck.values.resolving import DEFAULT_MAX_SIZE, Resolver

_PARALLEL_FETCHES = 8


async def get(session: Session, envelope: EnvelopeLike, field: str = "") -> bytes:
    """The verified bytes of the payload, or of one field."""
    content = await _content(session, envelope, field)
    return content if isinstance(content, bytes) else await content.read(0, content.reference.size)


async def get_many(
    session: Session, envelopes: Iterable[EnvelopeLike], *, concurrency: int = 8
) -> list[BatchResult[bytes]]:
    """`get` each envelope. The results are in order, and one failure does not stop the others."""
    return await each(session, partial(get, session), envelopes, concurrency)


async def open_file(session: Session, envelope: EnvelopeLike, field: str = "") -> AsyncPayloadFile:
    """A seekable file. The service checks every range; SHA-256 is checked when it is read through."""
    return await AsyncPayloadFile(await _content(session, envelope, field)).prime()


async def download(
    session: Session,
    envelope: EnvelopeLike,
    destination: str | os.PathLike[str] | IO[bytes],
    *,
    field: str = "",
    progress: Progress | None = None,
) -> None:
    """Write the payload out, resuming after a cut. A path gets the whole, verified file or stays as it was."""
    if isinstance(destination, str) and destination.endswith(("/", "/.")):  # a `Path` would drop that ending
        raise InvalidRequestError(f"give a file's name to write to: {destination!r} is a folder's")
    content = await _content(session, envelope, field)
    opened = _opened(Path(destination)) if isinstance(destination, str | os.PathLike) else nullcontext(destination)
    file, written = opened.__enter__(), 0

    async def write(chunk: bytes) -> None:
        nonlocal written
        await session.transport.offload(partial(_write_all, file, chunk))
        written += len(chunk)
        if progress:
            progress(written)

    try:
        await (write(content) if isinstance(content, bytes) else content.stream(0, content.reference.size, write))
        if hasattr(file, "flush"):  # or whoever opens the file by its name finds it cut short
            await session.transport.offload(file.flush)
    except BaseException:
        opened.__exit__(*sys.exc_info())
        raise
    await session.transport.offload(partial(opened.__exit__, None, None, None))  # it syncs


async def references(session: Session, message: EnvelopeLike) -> list[RefPayload]:
    """All that an envelope refers to, through nested envelopes too, as far as those can still be read."""
    envelope = Envelope.parse(message)
    session.screen(envelope.tenant)
    return await resolver_for(session, envelope).references(envelope.payload, missing_ok=True)


def resolver_for(session: Session, envelope: Envelope, max_size: int = DEFAULT_MAX_SIZE) -> Resolver:
    async def fetch(references: Sequence[RefPayload]) -> list[bytes]:
        tenant = await session.admit(envelope)
        jobs = [partial(Transfer(session, tenant, each).read, 0, each.size) for each in references]
        return await session.transport.gather(jobs, _PARALLEL_FETCHES)

    return Resolver(fetch, max_size)


async def _content(session: Session, message: EnvelopeLike, field: str) -> Transfer | bytes:
    envelope = Envelope.parse(message)
    session.screen(envelope.tenant)
    content = await resolver_for(session, envelope).content(envelope.payload, pointers.parse(field))
    if isinstance(content, RefPayload):
        return Transfer(session, await session.admit(envelope), content)
    return content.data


def _opened(path: Path) -> AbstractContextManager[IO[bytes]]:
    mode = 0o666
    with suppress(FileNotFoundError):
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):  # /dev/null or a pipe must not be replaced by a file
            return path.open("wb")
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    return replacing(path.resolve(), stat.S_IMODE(mode))


def _write_all(file: IO[bytes], chunk: bytes) -> None:
    # An unbuffered file may take only part.
    while chunk:
        taken: int | None = file.write(chunk)
        if taken is None and isinstance(file, io.RawIOBase):
            raise BlockingIOError("the destination is a non-blocking file, and it is full")
        chunk = b"" if taken is None else chunk[taken:]
