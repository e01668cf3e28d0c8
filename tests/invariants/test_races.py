"""Each test stops one call at its weakest point, on PostgreSQL, and lets another run into it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from coatcheck.errors import GoneError, LockedError, UnavailableError
from coatcheck.names import digest_of
from coatcheck_app.blobs.writing import BlobWriter
from coatcheck_app.catalog import holds, payloads, schema, usage
from coatcheck_app.catalog.database import CatalogError
from coatcheck_app.service import erasing, holding, moving, reading, undeleting
from tests.invariants.operations import OTHER, PAGE, TWO_FRAMES
from tests.invariants.rig import TENANT
from tests.support.inspecting import DAY, HOUR, MINUTE, wait_until


@pytest.fixture
def new_catalog(postgres):
    return postgres.new_database


@pytest.fixture(autouse=True)
def _nothing_is_lost_or_leaked(rig):
    yield
    rig.assert_sound()
    rig.assert_drains()


@contextmanager
def stopped(call, after):
    """Run `call` until it returns from the function `after`, an owner and a name. It goes on when the block ends."""
    original, arrived, resume = getattr(*after), threading.Event(), threading.Event()

    def stop_the_first_caller(*arguments, **options):
        outcome = original(*arguments, **options)
        if not arrived.is_set():
            arrived.set()
            resume.wait()
        return outcome

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(*after, stop_the_first_caller)
        running = pool.submit(call)
        try:
            wait_until(arrived.is_set)
            yield running
        finally:
            resume.set()


@pytest.fixture
def rival(rig):
    """Starts a call, and returns when it has ended or is waiting for a lock."""

    def is_waiting():
        with rig.service.database.engine.connect() as connection:
            waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = %s"
            return connection.exec_driver_sql(waiting, (connection.engine.url.database,)).scalar()

    def start(call):
        running = pool.submit(call)
        wait_until(lambda: running.done() or is_waiting())
        return running

    with ThreadPoolExecutor(1) as pool:
        yield start


def erase(rig, content):
    return erasing.erase(rig.service, TENANT, [digest_of(content)])


def move(rig, content):
    return moving.move(rig.service, TENANT, digest_of(content), rig.service.sites.named("far"))


def half_read(rig, content):
    pieces = reading.read(rig.service, rig.check_in(content), 0, len(content))
    return next(pieces), pieces


def test_a_sweep_passes_over_a_payload_that_is_being_held(rig, rival):
    rig.check_in(PAGE, MINUTE)
    with stopped(lambda: rig.hold([PAGE], DAY), after=(payloads, "lock")) as held:
        rig.clock.advance(HOUR)
        swept = rival(rig.sweep)
    held.result()
    assert (swept.result().expired, rig.fate(PAGE)) == (0, "held")


def end_with_its_window(rig, content):
    rig.check_in(content, MINUTE)
    rig.clock.advance(HOUR)
    rig.sweep()
    rig.run_for(HOUR)


def test_a_hold_that_meets_the_start_of_the_undelete_window_keeps_the_payload(rig, rival):
    rig.check_in(PAGE, MINUTE)
    rig.clock.advance(HOUR)
    with stopped(rig.sweep, after=(payloads, "lock_ended")) as swept:
        held = rival(lambda: rig.hold([PAGE], DAY))
    swept.result(), held.result()
    rig.run_for(HOUR)
    assert (rig.sweep().deleted, rig.fate(PAGE)) == (0, "held")


def test_a_hold_is_refused_once_the_payload_is_doomed(rig, rival):
    end_with_its_window(rig, PAGE)
    with stopped(rig.sweep, after=(payloads, "bury")) as swept:
        held = rival(lambda: rig.hold([PAGE], DAY))
    assert swept.result().deleted == 1
    assert isinstance(held.exception(), GoneError)


def test_a_sweep_passes_over_a_payload_that_is_being_undeleted(rig, rival):
    end_with_its_window(rig, PAGE)
    references = {digest_of(PAGE): None}
    with stopped(lambda: undeleting.undelete(rig.service, TENANT, references, DAY), (payloads, "lock")) as undeleted:
        swept = rival(rig.sweep)
    assert (undeleted.result().undeleted, swept.result().deleted, rig.fate(PAGE)) == (1, 0, "held")


def test_an_erasure_waits_for_a_lock_that_is_being_placed(rig, rival):
    rig.check_in(PAGE)
    with stopped(lambda: rig.hold([PAGE], DAY, "audit", locked=True), after=(holds, "place")):
        erased = rival(lambda: erase(rig, PAGE))
    assert isinstance(erased.exception(), LockedError)
    assert rig.fate(PAGE) == "held"


def test_a_release_does_not_undo_a_hold_that_is_placed_meanwhile(rig, rival):
    rig.check_in(PAGE, DAY, "index")
    with stopped(lambda: holding.release(rig.service, TENANT, [digest_of(PAGE)], ["index"]), (holds, "release")):
        held = rival(lambda: rig.hold([PAGE], DAY))
    held.result()
    rig.clock.advance(HOUR)
    assert rig.fate(PAGE) == "held"


def test_known_bytes_that_are_swept_after_their_verification_are_stored_anew(rig):
    end_with_its_window(rig, PAGE)
    with stopped(lambda: rig.check_in(PAGE), after=(reading, "is_intact")) as upload:
        assert rig.sweep().deleted == 1
    upload.result()
    assert rig.fate(PAGE) == "held"


def test_a_late_delete_misses_bytes_that_were_checked_in_again(rig):
    rig.check_in(PAGE, MINUTE)
    rig.clock.advance(2 * MINUTE)
    store = rig.service.sites.named("near").store
    with stopped(lambda: erase(rig, PAGE), after=(store, "swap_marker")) as erased:
        rig.check_in(PAGE)
    assert (erased.result().erased, rig.fate(PAGE), len(rig.files())) == (1, "held", 1)


def test_an_upload_whose_key_was_swept_is_not_acknowledged(rig):
    with stopped(lambda: rig.check_in(TWO_FRAMES), after=(BlobWriter, "write")) as upload:
        rig.clock.advance(HOUR)
        rig.sweep()
    assert isinstance(upload.exception(), UnavailableError)
    assert rig.fate(TWO_FRAMES) == "unknown"


def test_an_upload_whose_sealed_blob_was_adopted_commits_all_the_same(rig):
    with stopped(lambda: rig.check_in(PAGE), after=(BlobWriter, "finish")) as upload:
        rig.clock.advance(HOUR)
        assert rig.sweep().adopted == 1
    upload.result()
    rig.sweep()
    assert (rig.fate(PAGE), len(rig.files())) == ("held", 1)


def test_an_upload_whose_blob_was_adopted_and_erased_is_not_acknowledged(rig):
    with stopped(lambda: rig.check_in(PAGE), after=(BlobWriter, "finish")) as upload:
        rig.clock.advance(HOUR)
        rig.sweep()
        erase(rig, PAGE)
    assert isinstance(upload.exception(), UnavailableError)
    assert rig.fate(PAGE) == "erased"


def test_a_sweep_passes_over_a_lapsed_key_that_is_being_committed(rig, rival):
    with stopped(lambda: rig.check_in(PAGE), after=(BlobWriter, "end_lease")) as upload:
        rig.clock.advance(HOUR)
        swept = rival(rig.sweep)
    upload.result()
    swept.result()
    assert rig.fate(PAGE) == "held"


def test_equal_uploads_at_once_leave_one_blob_with_both_holds(rig, rival):
    with stopped(lambda: rig.check_in(PAGE, DAY, "index"), after=(usage, "add")) as first:
        second = rival(lambda: rig.check_in(PAGE, MINUTE, "archive"))
    assert first.result().digest == second.result().digest
    assert {row.name for row in rig.rows(schema.holds)} == {"index", "archive"}
    rig.clock.advance(HOUR)
    rig.sweep()
    assert (rig.fate(PAGE), len(rig.files())) == ("held", 1)


def test_a_blob_whose_commit_lost_its_reply_is_not_removed(rig, monkeypatch):
    write = rig.service.database.write

    def lose_the_commits_reply(work):
        if isinstance(outcome := write(work), payloads.Payload):
            raise CatalogError("the connection was lost")
        return outcome

    with monkeypatch.context() as patch:
        patch.setattr(rig.service.database, "write", lose_the_commits_reply)
        with pytest.raises(UnavailableError):
            rig.check_in(PAGE)
    assert rig.fate(PAGE) == "held"


def test_a_writer_that_gives_up_on_a_commit_still_under_way_does_not_remove_the_blob(rig, rival, monkeypatch):
    end_lease, blobs = BlobWriter.end_lease, []
    monkeypatch.setattr(BlobWriter, "end_lease", lambda new, *rest: (blobs.append(new), end_lease(new, *rest)))
    with stopped(lambda: rig.check_in(PAGE), after=(usage, "add")) as upload:
        giving_up = rival(lambda: blobs[0].close(committed=False))
    upload.result()
    giving_up.result()
    assert rig.fate(PAGE) == "held"


def test_a_read_goes_on_from_the_new_blob_after_a_move(rig):
    first, rest = half_read(rig, TWO_FRAMES)
    move(rig, TWO_FRAMES)
    assert rig.sweep().deleted == 1
    assert first + b"".join(rest) == TWO_FRAMES


def test_a_read_ends_as_gone_after_an_erasure(rig):
    _, rest = half_read(rig, TWO_FRAMES)
    erase(rig, TWO_FRAMES)
    with pytest.raises(GoneError, match="erased"):
        next(rest)


def test_a_move_does_not_bring_back_what_was_erased_meanwhile(rig):
    rig.check_in(PAGE)
    with stopped(lambda: move(rig, PAGE), after=(moving, "copy_into")) as moved:
        erase(rig, PAGE)
    assert isinstance(moved.exception(), GoneError)
    assert rig.files() == {}


def test_a_renewal_keeps_the_rest_when_one_payload_goes_before_it_is_moved(rig):
    for content in (PAGE, OTHER):
        rig.check_in(content, HOUR, "run")
    run = holding.matching(None, "run")
    with stopped(lambda: holding.renew_matching(rig.service, TENANT, run, 30 * DAY), (moving, "copy_into")) as renewed:
        gone, kept = sorted((PAGE, OTHER), key=digest_of)
        erase(rig, gone)
    assert renewed.result() == 1
    rig.clock.advance(DAY)
    assert rig.fate(kept) == "held"
