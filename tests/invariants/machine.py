"""Gives each call to the service and to the model, and compares the answers and all that is left."""

import math
from collections import Counter
from contextlib import nullcontext
from itertools import count

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from coatcheck.errors import GoneError, LockedError, NoRecordError, NoStoreFitsError, UnknownPayloadError
from coatcheck.names import digest_of
from coatcheck_app.catalog import schema
from coatcheck_app.catalog.records import RecordKey
from coatcheck_app.service import erasing, holding, moving, reading, records, undeleting
from tests.invariants.model import GRACE as GRACE_MS
from tests.invariants.model import TTL_HOLD, WINDOW, Model, Record
from tests.invariants.rig import envelope_of
from tests.support.inspecting import DAY, GRACE, HOUR, MINUTE

CONTENTS = [b"", b"a page", b"compressible " * 400]
TENANTS, NAMES = ["acme", "acme-2"], ["run-4", "run-4/ocr", "run-42"]
RECORD_WRITE = 900

tenants = st.sampled_from([TENANTS[0], *TENANTS, TENANTS[0]])
contents = st.sampled_from(CONTENTS)
some_contents = st.lists(contents, min_size=1, max_size=2, unique=True)
names = st.sampled_from(NAMES)
some_names = st.lists(names, min_size=1, max_size=2, unique=True)
ttls = st.sampled_from([HOUR, MINUTE, GRACE, DAY, 30 * DAY])
holdings = st.one_of(
    st.tuples(ttls, st.just([]), st.just(False)),
    st.tuples(ttls | st.just(math.inf), some_names, st.just(False)),
    st.tuples(ttls, some_names, st.booleans()),
)
record_keys = st.builds(RecordKey, tenants, st.sampled_from(["cache", "output"]), st.just("step"))


def refused_if(condition, error):
    """A refusal skips the rest of the block, so the model stays as it was."""
    return pytest.raises(error) if condition else nullcontext()


class Machine(RuleBasedStateMachine):
    def __init__(self, rig):
        super().__init__()
        self.rig, self.model, self.record_numbers = rig, Model(rig.clock), count()
        self.sweeps = []  # the sweep clock and the date, of each

    @initialize(first=st.lists(holdings, min_size=len(CONTENTS), max_size=len(CONTENTS)))
    def start_with_something_to_lose(self, first):
        for content, holds in zip(CONTENTS, first, strict=True):
            self.check_in(TENANTS[0], content, holds)

    @rule(tenant=tenants, content=contents, holds=holdings)
    def check_in(self, tenant, content, holds):
        ttl, names, locked = holds
        answer = self.rig.check_in(content, ttl, *names, tenant=tenant, locked=locked)
        self.model.place((tenant, content), names, self.model.after(ttl), locked)
        assert (answer.digest, answer.ends_at) == (digest_of(content), self.model.end((tenant, content)))

    @rule(tenant=tenants, content=contents, start=st.integers(0, 9), length=st.integers(0, 6000))
    def read_a_range(self, tenant, content, start, length):
        with self.needing(tenant, [content]):
            payload = reading.find_held(self.rig.service, tenant, digest_of(content))
            end = min(start + length, len(content))
            assert b"".join(reading.read(self.rig.service, payload, start, end)) == content[start:end]

    @rule(tenant=tenants, wanted=some_contents, holds=holdings)
    def hold(self, tenant, wanted, holds):
        ttl, names, locked = holds
        with self.needing(tenant, wanted, self.is_holdable):
            self.rig.hold(wanted, ttl, *names, tenant=tenant, locked=locked)
            for content in wanted:
                self.model.place((tenant, content), names, self.model.after(ttl), locked)

    @rule(tenant=tenants, wanted=some_contents, names=some_names)
    def release(self, tenant, wanted, names):
        with refused_if(any(self.model.is_locked((tenant, each), names) for each in wanted), LockedError):
            answer = holding.release(self.rig.service, tenant, map(digest_of, wanted), names)
            assert answer.released == sum(self.model.release((tenant, each), name) for each in wanted for name in names)

    @rule(tenant=tenants, prefix=names)
    def release_by_prefix(self, tenant, prefix):
        answer = holding.release_matching(self.rig.service, tenant, holding.matching(None, prefix))
        released = [self.model.release(*hold[:2]) for hold in self.model.under(tenant, prefix, self.model.live)]
        assert (answer.released, answer.locked) == (released.count(True), released.count(False))

    @rule(tenant=tenants, prefix=names, ttl=ttls)
    def renew_by_prefix(self, tenant, prefix, ttl):
        remembered = self.model.under(tenant, prefix, self.model.remembered)
        matched = [
            (each, name) for each, name, hold in remembered if hold.ends_at > self.model.now or not hold.released
        ]
        assert holding.renew_matching(self.rig.service, tenant, holding.matching(None, prefix), ttl) == len(matched)
        for payload, name in matched:
            self.model.place(payload, [name], self.model.after(ttl))

    @rule(tenant=tenants, content=contents, ttl=ttls)
    def undelete(self, tenant, content, ttl):
        with self.needing(tenant, [content], self.model.stored.__contains__):
            answer = undeleting.undelete(self.rig.service, tenant, {digest_of(content): None}, ttl)
            assert answer.undeleted == self.model.undelete((tenant, content), self.model.after(ttl))

    @rule(tenant=tenants, prefix=names, ttl=ttls)
    def undelete_by_prefix(self, tenant, prefix, ttl):
        model, answer = self.model, undeleting.undelete_prefix(self.rig.service, tenant, prefix, None, ttl)
        matched = model.under(tenant, prefix, model.remembered)
        assert answer.undeleted == len(
            {each for each, _, hold in matched if model.restore(each, hold, model.after(ttl))}
        )

    @rule(key=record_keys, results=some_contents, ttl=ttls)
    def write_record(self, key, results, ttl):
        model, tenant = self.model, key.tenant
        envelopes = [envelope_of(each, tenant) for each in results]
        first = None if key.kind == "cache" else model.record(key)
        late = first is not None and first.results != results
        with self.needing(tenant, [first.body]) if late else self.needing(tenant, results, self.is_holdable):
            answer = records.put(self.rig.service, key, envelopes, ttl, None, None, model.now)
            if not late:
                body = b"[%b]" % b",".join(envelope.to_json() for envelope in envelopes)
                name = f"/{next(self.record_numbers)}"
                model.place((tenant, body), [name], model.after(RECORD_WRITE))
                if first:
                    model.release((tenant, body), name)
                else:
                    model.drop_record(key)
                    model.records[key] = Record(results, body, name, model.after(ttl))
                for each in (*results, body):
                    record = model.records[key]
                    model.place((tenant, each), [record.hold_name], record.expires_at + GRACE_MS)
            assert answer.written is not late
            assert answer.envelopes == [envelope_of(each, tenant) for each in model.records[key].results]

    @rule(key=record_keys)
    def read_record(self, key):
        record, tenant = self.model.record(key), key.tenant
        missed = record is None or (
            key.kind == "cache"
            and not all(record.hold_name in self.model.live((tenant, each)) for each in (*record.results, record.body))
        )
        with pytest.raises(NoRecordError) if missed else self.needing(tenant, [record.body]):
            answer = records.get(self.rig.service, key, None)
            assert answer.envelopes == [envelope_of(each, tenant) for each in record.results]

    @rule(tenant=tenants)
    def invalidate(self, tenant):
        key = RecordKey(tenant, "cache", "step")
        assert records.invalidate(self.rig.service, tenant, [key.key]) == (self.model.record(key) is not None)
        self.model.drop_record(key)

    @rule(tenant=tenants, content=contents)
    def erase(self, tenant, content):
        payload = (tenant, content)
        with (
            refused_if(payload not in self.model.holds, UnknownPayloadError),
            refused_if(self.model.is_locked(payload), LockedError),
        ):
            assert erasing.erase(self.rig.service, tenant, [digest_of(content)]).erased == self.model.erase(payload)

    @rule(tenant=st.sampled_from(TENANTS))
    def erase_tenant(self, tenant):
        answer = erasing.erase_tenant(self.rig.service, tenant)
        erased = [self.model.erase(payload) for payload in list(self.model.stored) if payload[0] == tenant]
        self.model.records = {key: record for key, record in self.model.records.items() if key.tenant != tenant}
        assert (answer.erased, answer.locked) == (erased.count(True), erased.count(False))

    @rule(tenant=tenants, content=contents, store=st.sampled_from(["far", "near"]))
    def move(self, tenant, content, store):
        service, payload = self.rig.service, (tenant, content)
        too_long = self.model.live(payload) and self.model.end(payload) > self.model.after(self.rig.NEAR_LIMIT)
        with (
            self.needing(tenant, [content], self.model.stored.__contains__),
            refused_if(store == "near" and too_long, NoStoreFitsError),
        ):
            if moving.move(service, tenant, digest_of(content), target := service.sites.named(store)):
                self.model.delete_at.pop(payload, None)  # its window starts again
            assert reading.find(service, tenant, digest_of(content)).blob.store_id == target.id

    @rule(seconds=st.sampled_from([0.001, MINUTE, GRACE - 0.001, GRACE, HOUR, DAY, 90 * DAY]))
    def advance_the_clock(self, seconds):
        self.rig.clock.advance(seconds)

    @rule(seconds=st.sampled_from([MINUTE, HOUR, DAY, 4 * DAY]))
    def let_the_sweepers_run(self, seconds):
        self.sweep()
        self.rig.run_for(seconds)
        self.model.sweep_clock += seconds * 1000
        self.sweep()

    @rule()
    def sweep_with_a_wrong_date_and_put_it_right(self):
        """The invariants then show that nothing was lost."""
        self.sweep()
        live = {payload: self.model.live(payload) for payload in self.model.stored}
        for jump in (400 * DAY, -400 * DAY):
            self.rig.clock.advance(jump)
            self.rig.service.leases.renew()
            self.sweep()
        assert {payload: self.model.live(payload) for payload in self.model.stored} == live

    @rule()
    def sweep(self):
        expired, model = self.rig.sweep().expired, self.model
        horizon = min(row.horizon for row in self.rig.rows(schema.stores))
        self.sweeps.append((model.sweep_clock, model.now))
        assert not horizon or self.sweeps[0][0] <= model.sweep_clock - WINDOW
        assert all(horizon <= date for clock, date in self.sweeps if clock >= model.sweep_clock - WINDOW)
        assert expired == model.sweep(horizon)
        assert self.rig.files().keys() == {row.blob_key for row in self.rig.rows(schema.payloads) if row.blob_key}

    @rule(cleanly=st.booleans())
    def restart(self, cleanly):
        self.rig.restart(cleanly)

    @invariant()
    def every_payload_has_the_fate_that_the_model_gives_it(self):
        for tenant, content in {(tenant, each) for tenant in TENANTS for each in CONTENTS} | self.model.holds.keys():
            assert self.rig.fate(content, tenant) in self.model.fates((tenant, content))

    @invariant()
    def the_catalog_has_the_same_payloads_holds_and_records(self):
        model, rows = self.model, self.rig.rows
        assert {
            (row.tenant, row.digest): (row.ends_at, bool(row.blob_key), bool(row.delete_at))
            for row in rows(schema.payloads)
        } == {
            (payload[0], digest_of(payload[1])): (
                model.end(payload),
                payload in model.stored,
                payload in model.delete_at,
            )
            for payload in model.holds
        }
        # The names of records' holds are random.
        assert Counter(
            (row.tenant, row.digest, row.name in NAMES and row.name, row.ends_at)
            for row in rows(schema.holds)
            if row.ends_at > model.now
        ) == Counter(
            (tenant, digest_of(content), name in NAMES and name, hold.ends_at)
            for tenant, content in model.holds
            for name, hold in model.live((tenant, content)).items()
            if name != TTL_HOLD
        )
        assert {row[:3]: row.expires_at for row in rows(schema.records) if row.expires_at > model.now} == {
            key: record.expires_at for key, record in model.records.items() if model.record(key)
        }

    @invariant()
    def every_file_is_in_the_catalog(self):
        blobs = {row.blob_key for row in self.rig.rows(schema.payloads) if row.blob_key}
        assert blobs <= self.rig.files().keys() <= blobs | {row.key for row in self.rig.rows(schema.loose_keys)}

    def teardown(self):
        with self.rig:
            self.rig.assert_sound()
            self.rig.clock.advance(30 * DAY)  # past every lock
            for tenant in TENANTS:
                holding.release_matching(self.rig.service, tenant, holding.matching(None, None, required=False))
            self.rig.assert_drains()

    def needing(self, tenant, wanted, is_there=None):
        """The call must be refused unless all of these are there, which by default means held."""
        all_there = all((is_there or self.model.live)((tenant, each)) for each in wanted)
        return refused_if(not all_there, (GoneError, UnknownPayloadError))

    def is_holdable(self, payload):
        """If two holds ended together the model allows either fate, so this asks which the service gave."""
        return payload in self.model.stored and self.rig.fate(payload[1], payload[0]) in ("held", "expired")
