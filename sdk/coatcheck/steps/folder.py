"""Steps from a folder: a command in `inbox/` becomes a result in `outbox/`."""

import asyncio
import glob
import itertools
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from coatcheck import jsontext
from coatcheck.durable import make_folder, replacing, sync_folder
from coatcheck.envelope import MAX_ENVELOPE_SIZE
from coatcheck.errors import InvalidRequestError
from coatcheck.steps.host import StepHost
from coatcheck.steps.outcomes import StepResult, log
from coatcheck.steps.retrying import settle, stopped_within

_POLL = 0.05
_PAUSE_AFTER_AN_ERROR = 2
_TIME_TO_FINISH_WRITING = 10
_LONGEST_STEM = 240  # bytes, which leaves room for a number


class Folder:
    """Takes `inbox/NAME.json` and `inbox/STEP/NAME.json`. Several hosts may share one folder."""

    def __init__(self, path: str | os.PathLike[str], *, concurrency: int = 8, attempts: int = 5) -> None:
        self._inbox, self._outbox, self._failed = (Path(path) / name for name in ("inbox", "outbox", "failed"))
        if concurrency < 1:
            raise InvalidRequestError("concurrency is at least 1")
        self._concurrency, self._attempts = concurrency, attempts

    async def serve(self, host: StepHost, stop: asyncio.Event) -> None:
        make_folder(self._inbox)
        make_folder(self._outbox)
        in_hand: set[Path] = set()
        slots = asyncio.Semaphore(self._concurrency)

        async def take(path: Path) -> None:
            try:
                try:
                    await self._process(host, path, stop)
                finally:
                    slots.release()
            except OSError as error:  # the command stays, and the others go on
                log.error("cannot read %s: %s", path, error)
                await stopped_within(stop, _PAUSE_AFTER_AN_ERROR)
            in_hand.discard(path)

        async with asyncio.TaskGroup() as tasks:
            while not await stopped_within(stop, _POLL):
                for path in await asyncio.to_thread(self._commands):
                    if path not in in_hand and not stop.is_set():
                        await slots.acquire()
                        in_hand.add(path)
                        tasks.create_task(take(path))

    def _commands(self) -> list[Path]:
        # Unlike pathlib's, these calls pass over what is hidden, out of reach or gone meanwhile.
        names = (name for at in ("", "*/") for name in glob.glob(at + "*.[jJ][sS][oO][nN]", root_dir=self._inbox))
        return list(filter(os.path.isfile, map(self._inbox.joinpath, sorted(names))))

    async def _process(self, host: StepHost, path: Path, stop: asyncio.Event) -> None:
        """The result is on disk before the command goes, so a crash can only repeat a step."""
        with suppress(FileNotFoundError), await asyncio.to_thread(path.open, "rb") as file:
            if stop.is_set() or (command := await asyncio.to_thread(_claim, file, path)) is None:
                return
            step = None if path.parent == self._inbox else path.parent.name
            result = await settle(host, command, step, self._attempts, stop)
            if result and await _persist(partial(self._publish, file, path, result), path, stop):
                await _persist(partial(self._retire, file, path, command, result), path, stop)

    def _publish(self, file: BinaryIO, path: Path, result: StepResult) -> None:
        mode = os.fstat(file.fileno()).st_mode & 0o666
        with _unused(self._outbox / path.relative_to(self._inbox)) as name, replacing(name, mode) as output:
            output.write(result.to_json())

    def _retire(self, file: BinaryIO, path: Path, command: bytes, result: StepResult) -> None:
        def is_the_command(name: Path) -> bool:
            """A new one may have taken its name, or been written over it."""
            return _is_still_at(file, name) and _content(file).rstrip() == command.rstrip()

        if not is_the_command(path):
            return
        if result.outcome.status == "failed":
            with _unused(self._failed / path.relative_to(self._inbox)) as kept:
                path.rename(kept)
            sync_folder(kept.parent)
            return
        # Out of any writer's way first. A command that came just now runs under this name.
        aside = path.rename(path.with_name(f"{path.stem[:48]}.{secrets.token_hex(6)}.json"))
        if is_the_command(aside):
            aside.unlink()


async def _persist(work: Callable[[], None], path: Path, stop: asyncio.Event) -> bool:
    """Whether the work was done before `stop`. Giving up would run the step again, and again."""
    while True:
        try:
            await asyncio.to_thread(work)
            return True
        except OSError as error:
            log.error("cannot finish %s: %s", path, error)
        if await stopped_within(stop, _PAUSE_AFTER_AN_ERROR):
            return False


def _claim(file: BinaryIO, path: Path) -> bytes | None:
    """The command, unless another host has it or it is still being written. The lock ends with its holder."""
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    if not _is_still_at(file, path):
        return None
    command = _content(file)
    if abs(time.time() - os.fstat(file.fileno()).st_mtime) < _TIME_TO_FINISH_WRITING:
        try:
            jsontext.load(command)
        except ValueError:
            return None
    return command


def _content(file: BinaryIO) -> bytes:
    with open(file.fileno(), "rb", closefd=False) as afresh:  # past the buffer of an earlier read
        afresh.seek(0)
        return afresh.read(MAX_ENVELOPE_SIZE + 1)


def _is_still_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


@contextmanager
def _unused(path: Path) -> Iterator[Path]:
    """`NAME.json`, or `NAME.2.json` and so on while an earlier one is there. No host takes it during the block."""
    import fcntl

    if not path.parent.is_dir():
        make_folder(path.parent)
    stem = os.fsencode(path.stem)
    short = path.stem if len(stem) <= _LONGEST_STEM else stem[:_LONGEST_STEM].decode(errors="ignore")
    numbered = (path.with_name(f"{short}.{number}{path.suffix}") for number in itertools.count(2))
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield next(itertools.filterfalse(os.path.lexists, itertools.chain([path], numbered)))
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)  # a step's forked child may share the descriptor
        os.close(folder)
