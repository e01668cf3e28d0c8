"""What docs/retention.md promises, in dictionaries. A payload is (tenant, bytes), and times are milliseconds."""

from dataclasses import dataclass

from coatcheck_app.catalog.schema import NEVER

GRACE, TOMBSTONE_TTL = 900_000, 90 * 86_400_000
WINDOW, TICK = 3 * 86_400_000, 30_000
TTL_HOLD = ""


@dataclass
class Hold:
    expires_at: int
    ends_at: int
    locked_until: int = 0
    released: bool = False
    forgotten: bool = False
    """It has ended, and can no longer be renewed or undeleted."""


@dataclass
class Record:
    results: list[bytes]
    body: bytes
    hold_name: str
    expires_at: int


class Model:
    def __init__(self, clock):
        self._clock = clock
        self.holds = {}  # every payload that is known, tombstones too: its holds by name
        self.erased_at = {}
        self.stored = {}  # each payload that has a blob: since when
        self.delete_at = {}  # by the sweep clock, for those in the undelete window
        self.sweep_clock = 0
        self.records = {}

    @property
    def now(self):
        return self._clock.now

    def after(self, seconds):
        return min(self.now + seconds * 1000, NEVER)

    def live(self, payload):
        return {name: hold for name, hold in self.holds.get(payload, {}).items() if hold.ends_at > self.now}

    def end(self, payload):
        return max((hold.ends_at for hold in self.holds[payload].values()), default=self.erased_at.get(payload))

    def fates(self, payload):
        """More than one only where two holds ended in the same millisecond."""
        if payload not in self.holds:
            return {"unknown"}
        if self.live(payload):
            return {"held"}
        last = [hold for hold in self.holds[payload].values() if hold.ends_at == self.end(payload)]
        return {"released" if hold.ends_at < hold.expires_at else "expired" for hold in last} or {"erased"}

    def is_locked(self, payload, names=None):
        return any(
            hold.locked_until > self.now for name, hold in self.live(payload).items() if name in (names or [name])
        )

    def place(self, payload, names, until, locked=False):
        self.stored.setdefault(payload, self.now)
        self.delete_at.pop(payload, None)
        for name in names or [TTL_HOLD]:
            earlier = self.live(payload).get(name, Hold(0, 0))
            expiry = max(earlier.expires_at, until)
            self.holds.setdefault(payload, {})[name] = Hold(expiry, expiry, max(earlier.locked_until, until * locked))

    def release(self, payload, name):
        """Whether the hold is now released."""
        if (hold := self.live(payload).get(name)) is None or hold.locked_until > self.now:
            return False
        hold.ends_at, hold.released = min(hold.ends_at, self.now + GRACE), True
        return True

    def remembered(self, payload):
        return {name: hold for name, hold in self.holds.get(payload, {}).items() if not hold.forgotten}

    def under(self, tenant, prefix, among):
        """The holds that a prefix matches, among the `live` or the `remembered`."""
        segments = prefix.split("/")
        found = ((payload, name, hold) for payload in self.stored for name, hold in among(payload).items())
        return [each for each in found if each[0][0] == tenant and each[1].split("/")[: len(segments)] == segments]

    def restore(self, payload, hold, until):
        """Whether the hold had been released or had ended."""
        if not hold.released and hold.ends_at > self.now:
            return False
        hold.expires_at = hold.ends_at = max(hold.expires_at, until)
        hold.released = False
        self.delete_at.pop(payload, None)
        return True

    def undelete(self, payload, until):
        """Whether it changed anything."""
        end, had_ended = self.end(payload), not self.live(payload)
        last = {name: hold for name, hold in self.remembered(payload).items() if hold.ends_at >= end}
        restored = [self.restore(payload, hold, until) for name, hold in last.items() if name != TTL_HOLD]
        if had_ended and (TTL_HOLD in last or not any(restored)):
            self.place(payload, [], until)
        return had_ended or any(restored)

    def erase(self, payload):
        """Whether there was a blob to erase."""
        if payload not in self.stored or self.is_locked(payload):
            return False
        self.holds[payload], self.erased_at[payload] = {}, self.now
        self._delete(payload)
        return True

    def record(self, key):
        record = self.records.get(key)
        return record if record and record.expires_at > self.now else None

    def drop_record(self, key):
        if record := self.records.pop(key, None):
            for payload in self.holds:
                self.release(payload, record.hold_name)

    def sweep(self, horizon):
        """How many payloads enter the undelete window. What ended before the horizon is forgotten."""
        ended = {payload for payload in self.stored if not self.live(payload)}
        new = ended - self.delete_at.keys()
        self.delete_at = {
            payload: self.delete_at.get(payload)
            or self.sweep_clock + min(self.end(payload) - self.stored[payload], WINDOW) + TICK
            for payload in ended
        }
        for payload in [payload for payload, at in self.delete_at.items() if at <= self.sweep_clock]:
            self._delete(payload)
        for payload, holds in list(self.holds.items()):
            for name, hold in holds.items():
                hold.forgotten |= name != TTL_HOLD and hold.ends_at <= horizon
            if payload not in self.stored and self.end(payload) <= horizon - TOMBSTONE_TTL:
                del self.holds[payload]
        self.records = {key: record for key, record in self.records.items() if record.expires_at > horizon}
        return len(new)

    def _delete(self, payload):
        del self.stored[payload]
        self.delete_at.pop(payload, None)
        for hold in self.holds[payload].values():
            hold.forgotten = True
