"""Which received messages a delete may release."""

import threading
import time
from dataclasses import dataclass

from coatcheck.envelope import Envelope
from coatcheck.integrations.carrying import log

# A message that is forgotten is not released, and its hold ends at its ttl.
_MOST_REMEMBERED = 20_000


@dataclass
class _Receipt:
    message_id: str
    envelope: Envelope
    hidden_until: float


class Receipts:
    """SQS may accept and ignore a delete with a stale receipt handle, and then deliver the message again."""

    def __init__(self) -> None:
        self._by_handle: dict[str, _Receipt] = {}
        self._latest_handles: dict[str, str] = {}
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._by_handle)

    def add(self, handle: str, message_id: str, envelope: Envelope, hidden_until: float) -> None:
        with self._lock:
            self._remove(self._latest_handles.get(message_id, ""))
            self._by_handle[handle] = _Receipt(message_id, envelope, hidden_until)
            self._latest_handles[message_id] = handle
            if len(self._by_handle) > _MOST_REMEMBERED:
                self._remove(next(iter(self._by_handle)))

    def hide_for(self, handle: str, seconds: int) -> None:
        """Once a message has been visible, another consumer may have a newer handle."""
        if (receipt := self._by_handle.get(handle)) and (now := time.monotonic()) < receipt.hidden_until:
            receipt.hidden_until = now + seconds

    def deleted(self, handle: str) -> list[Envelope]:
        """The message's envelope, if the delete has surely taken effect."""
        with self._lock:
            receipt = self._remove(handle)
        if receipt and time.monotonic() >= receipt.hidden_until:
            log.warning("message %s was deleted after its visibility timeout, so it stays held", receipt.message_id)
            return []
        return [receipt.envelope] if receipt else []

    def _remove(self, handle: str) -> _Receipt | None:
        if receipt := self._by_handle.pop(handle, None):
            self._latest_handles.pop(receipt.message_id, None)
        return receipt
