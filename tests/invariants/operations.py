"""Operations to interrupt. Each sets its scene, and gives the call and what must be true once that has answered."""

from collections.abc import Callable
from typing import NamedTuple

from coatcheck.errors import UnavailableError
from coatcheck.names import digest_of
from coatcheck.units import MIB
from coatcheck_app.blobs.trailers import CheckIn
from coatcheck_app.catalog import loose_keys
from coatcheck_app.catalog.holds import Term
from coatcheck_app.catalog.records import RecordKey
from coatcheck_app.service import draining, erasing, holding, moving, reading, records, recovery, sweeping, undeleting
from tests.invariants.rig import TENANT, envelope_of
from tests.support.inspecting import DAY, HOUR, MINUTE

PAGE, OTHER, TWO_FRAMES = b"a page", b"another page", bytes(range(256)) * (MIB // 256) + b"tail"


class Scene(NamedTuple):
    call: Callable[[], object]
    done: Callable[[], bool]
    """Asked two hours after the answer."""
    kept: tuple[bytes, ...] = ()
    """What must read back, whether or not the call answers."""
    pauses: bool = False
    """Whether deletion may be paused until it has answered."""


def check_in_new_bytes(rig):
    return Scene(lambda: rig.check_in(TWO_FRAMES), lambda: rig.fate(TWO_FRAMES) == "held")


def check_in_known_bytes(rig):
    rig.check_in(TWO_FRAMES, HOUR)
    return Scene(lambda: rig.check_in(TWO_FRAMES), lambda: rig.fate(TWO_FRAMES) == "held", (TWO_FRAMES,))


def check_in_bytes_that_have_expired(rig):
    rig.check_in(PAGE, MINUTE)
    rig.clock.advance(MINUTE)
    return Scene(lambda: rig.check_in(PAGE, DAY, "run"), lambda: rig.fate(PAGE) == "held")


def repair_bytes_held_too_long_for_the_first_store(rig):
    key = rig.check_in(PAGE, 30 * DAY).blob.blob_key
    (rig.folder / "far" / key[-2:] / key).write_bytes(b"rot")
    return Scene(lambda: rig.check_in(PAGE), lambda: (rig.fate(PAGE), rig.store_of(PAGE)) == ("held", "far"))


def read(rig):
    rig.check_in(TWO_FRAMES)
    pieces = []

    def call():
        pieces.clear()
        payload = reading.find_held(rig.service, TENANT, digest_of(TWO_FRAMES))
        pieces.extend(reading.read(rig.service, payload, 0, payload.size))

    return Scene(call, lambda: b"".join(pieces) == TWO_FRAMES, (TWO_FRAMES,))


def hold_for_longer_than_the_store_keeps(rig):
    for content in (PAGE, OTHER):
        rig.check_in(content, HOUR)
    return Scene(
        lambda: rig.hold([PAGE, OTHER], 30 * DAY, "run"),
        lambda: all((rig.fate(each), rig.store_of(each)) == ("held", "far") for each in (PAGE, OTHER)),
        (PAGE, OTHER),
    )


def release(rig):
    rig.check_in(PAGE, DAY, "run/ocr")
    rig.check_in(OTHER, DAY, "run/ocr", "archive")
    return Scene(
        lambda: holding.release_matching(rig.service, TENANT, holding.matching(None, "run")),
        lambda: (rig.fate(PAGE), rig.fate(OTHER)) == ("released", "held"),
        (OTHER,),
    )


def write_an_output(rig):
    rig.check_in(PAGE, HOUR)
    return _writing(rig, RecordKey(TENANT, "output", "step"))


def replace_a_cache_entry(rig):
    key = RecordKey(TENANT, "cache", "step")
    rig.check_in(PAGE, HOUR)
    rig.check_in(OTHER, MINUTE)
    records.put(rig.service, key, [envelope_of(OTHER)], DAY, None, None, rig.clock.now)
    scene = _writing(rig, key)
    return scene._replace(done=lambda: scene.done() and rig.fate(OTHER) == "released")


def _writing(rig, key):
    results = [envelope_of(PAGE)]
    return Scene(
        lambda: records.put(rig.service, key, results, DAY, None, None, rig.clock.now),
        lambda: records.get(rig.service, key, None).envelopes == results and rig.fate(PAGE) == "held",
        (PAGE,),
    )


def erase(rig):
    key = rig.check_in(PAGE).blob.blob_key
    return Scene(
        lambda: erasing.erase(rig.service, TENANT, [digest_of(PAGE)]),
        lambda: rig.fate(PAGE) == "erased" and key not in rig.files(),
    )


def erase_a_tenant(rig):
    rig.check_in(PAGE, 30 * DAY)
    rig.check_in(OTHER, DAY, "audit", locked=True)
    return Scene(
        lambda: erasing.erase_tenant(rig.service, TENANT),
        lambda: rig.fate(PAGE) == "erased" and len(rig.files()) == 1,
        (OTHER,),
    )


def move(rig):
    rig.check_in(TWO_FRAMES)
    return Scene(
        lambda: moving.move(rig.service, TENANT, digest_of(TWO_FRAMES), rig.service.sites.named("far")),
        lambda: list(rig.files().values()) == ["far"],
        (TWO_FRAMES,),
    )


def empty_a_store(rig):
    rig.check_in(PAGE)
    return Scene(
        lambda: _unless_it_failed(
            draining.drain(
                rig.service, rig.service.sites.named("near"), rig.service.sites.named("far"), lambda *_: None
            )
        ),
        lambda: list(rig.files().values()) == ["far"],
        (PAGE,),
    )


def sweep(rig):
    rig.check_in(PAGE, MINUTE)
    rig.check_in(OTHER)
    rig.service.new_blob(rig.service.sites.named("far"), TENANT, None, rig.clock.now).write(TWO_FRAMES)
    rig.clock.advance(MINUTE)
    rig.sweep()
    rig.restart(cleanly=False)
    rig.run_for(HOUR)
    return Scene(lambda: _unless_it_failed(sweeping.sweep(rig.service)), lambda: len(rig.files()) == 1, (OTHER,))


def undelete(rig):
    rig.check_in(PAGE, DAY, "run/ocr")
    rig.clock.advance(10 * HOUR)
    holding.release_matching(rig.service, TENANT, holding.matching(None, "run"))
    rig.clock.advance(HOUR)
    rig.sweep()
    return Scene(
        lambda: undeleting.undelete_prefix(rig.service, TENANT, "run", None, 30 * DAY),
        lambda: (rig.fate(PAGE), rig.store_of(PAGE)) == ("held", "far"),
    )


def renew_what_has_expired(rig):
    rig.check_in(PAGE, DAY, "run")
    rig.clock.advance(7 * DAY)
    rig.sweep()
    return Scene(
        lambda: holding.renew_matching(rig.service, TENANT, holding.matching("run", None), DAY),
        lambda: rig.fate(PAGE) == "held",
    )


def adopt_under_a_lapsed_lease(rig):
    _seal_without_commit(rig, PAGE)
    rig.restart(cleanly=False)
    rig.clock.advance(HOUR)
    return Scene(lambda: _unless_it_failed(sweeping.sweep(rig.service)), lambda: rig.fate(PAGE) == "held", (PAGE,))


def recover(rig):
    _lose_commits(rig)
    return Scene(
        lambda: _unless_it_failed(recovery.recover(rig.service, DAY, lambda *_: None)),
        lambda: (rig.fate(PAGE), rig.fate(OTHER), len(rig.files())) == ("held", "held", 2),
        (OTHER,),
    )


def accept_a_restore(rig):
    _lose_commits(rig)
    key = rig.check_in(TWO_FRAMES).blob.blob_key
    (rig.folder / "near" / key[-2:] / key).unlink()
    return Scene(
        lambda: _unless_it_failed(recovery.accept_restore(rig.service, DAY, lambda *_: None)),
        lambda: [rig.fate(each) for each in (PAGE, OTHER, TWO_FRAMES)] == ["held", "held", "deleted"],
        (OTHER,),
        pauses=True,
    )


def _lose_commits(rig):
    """The catalog lacks `PAGE`, and a second copy of `OTHER`."""
    rig.check_in(OTHER)
    keys = [_seal_without_commit(rig, content) for content in (PAGE, OTHER)]
    rig.service.database.write(lambda session: loose_keys.end_leases(session, keys))


def _seal_without_commit(rig, content):
    now = rig.clock.now
    new = rig.service.new_blob(rig.service.sites.named("far"), TENANT, None, now)
    new.finish(content, CheckIn(TENANT, digest_of(content), len(content), now, [Term("run", now + 1000 * DAY)]))
    return new.key


def _unless_it_failed(report):
    if report.failures:
        raise UnavailableError(report.failures[0])


OPERATIONS = [
    check_in_new_bytes,
    check_in_known_bytes,
    check_in_bytes_that_have_expired,
    repair_bytes_held_too_long_for_the_first_store,
    read,
    hold_for_longer_than_the_store_keeps,
    release,
    write_an_output,
    replace_a_cache_entry,
    erase,
    erase_a_tenant,
    move,
    empty_a_store,
    sweep,
    undelete,
    renew_what_has_expired,
    adopt_under_a_lapsed_lease,
    recover,
    accept_a_restore,
]
