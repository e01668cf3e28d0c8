"""Releasing finished tasks' holds from a thread, as a worker's main loop must not wait for the service."""

import threading
import time
from queue import Queue
from typing import Any

from coatcheck.client import holds
from coatcheck.client.session import Session
from coatcheck.client.transport import run_blocking
from coatcheck.envelope import Envelope
from coatcheck.errors import CoatcheckError, UnavailableError
from coatcheck.integrations.carrying import log

_RETRY_DELAY = 2
_SHUTDOWN_TIMEOUT = 10


class Releaser:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._waiting: Queue[tuple[Envelope, str] | None] = Queue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def release(self, envelope: Envelope, hold: str) -> None:
        """Returns at once. The envelope says whose hold it is."""
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="coatcheck-releases", daemon=True)
                self._thread.start()
            self._waiting.put((envelope, hold))

    def stop(self, **_: Any) -> None:
        """Finish what is waiting, if the service allows. Any other hold ends at its ttl."""
        with self._lock:
            if self._thread is not None:
                self._waiting.put(None)
                self._thread.join(_SHUTDOWN_TIMEOUT)
                self._thread = None

    def _run(self) -> None:
        for envelope, hold in iter(self._waiting.get, None):
            while not run_blocking(self._attempt(envelope, hold)):
                time.sleep(_RETRY_DELAY)

    async def _attempt(self, envelope: Envelope, hold: str) -> bool:
        try:
            with self._session.context(await self._session.admit(envelope), {}):
                await holds.release_holds(self._session, name=hold, missing_ok=True)
        except UnavailableError:
            return False
        except CoatcheckError as error:
            log.warning("the hold %s was not released, so it ends at its ttl: %s", hold, error)
        return True
