"""What every store must do, as a pytest suite. Subclass it and supply a new, empty store:

class TestMyStore(StoreConformance):
    @pytest.fixture
    def store(self, tmp_path):
        return MyStore(f"mine://{tmp_path}")
"""

import itertools
import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from coatcheck.units import KIB, MIB
from coatcheck_stores.errors import BlobMissingError, StoreDeniedError, StoreError, StoreUnavailableError
from coatcheck_stores.interface import Store, Writer

_MARKER = b'{"store": "conformance"}'
_MANY_FRAMES = 25 * MIB + 7

_CALLS: dict[str, Callable[[Store], object]] = {
    "read": lambda store: store.read(new_key(), 0, 1),
    "write": lambda store: put_blob(store, b"x"),
    "delete": lambda store: store.delete([new_key()]),
    "scan": lambda store: list(store.scan()),
    "read_marker": lambda store: store.read_marker(),
    "write_marker": lambda store: store.write_marker(_MARKER),
}


def new_key() -> str:
    return secrets.token_hex(16)


def start(store: Store) -> Store:
    """Do what the service does before it touches a blob."""
    store.check()
    store.write_marker(_MARKER)
    return store


def write_pieces(writer: Writer, data: bytes, piece_sizes: Sequence[int] = (MIB,)) -> Writer:
    sizes, offset = itertools.cycle(piece_sizes), 0
    while offset < len(data):
        size = next(sizes)
        writer.write(data[offset : offset + size])
        offset += size
    return writer


def put_blob(store: Store, data: bytes, key: str | None = None) -> str:
    key = key or new_key()
    write_pieces(store.create(key, len(data)), data).commit()
    return key


def holds_exactly(store: Store, key: str, data: bytes) -> bool:
    """A plain `==` in an assertion would have pytest compute the difference of megabytes."""
    step = store.read_size
    offsets = range(0, len(data) + 1, step)
    return all(store.read(key, offset, offset + step) == data[offset : offset + step] for offset in offsets)


def error_kinds(store: Store) -> dict[str, type[StoreError] | None]:
    """How each kind of call fails."""
    kinds: dict[str, type[StoreError] | None] = dict.fromkeys(_CALLS)
    for name, call in _CALLS.items():
        try:
            call(store)
        except StoreError as error:
            kinds[name] = type(error)
    return kinds


class StoreConformance:
    @pytest.fixture
    def store(self) -> Store:
        raise NotImplementedError("define a `store` fixture that gives a new, empty store")

    @pytest.fixture(autouse=True)
    def _started(self, store: Store) -> Iterator[None]:
        with closing(store):
            store.check()
            self.first_marker = store.read_marker()
            store.write_marker(_MARKER)
            yield

    def test_a_new_store_has_no_marker_and_lists_nothing(self, store: Store) -> None:
        assert self.first_marker is None
        assert list(store.scan()) == []

    def test_the_marker_is_replaced_whole(self, store: Store) -> None:
        for marker in (b"a longer marker" * 20, b"short"):
            store.write_marker(marker)
            assert store.read_marker() == marker

    def test_a_marker_being_replaced_reads_as_the_old_or_the_new(self, store: Store) -> None:
        markers = [letter * 500 for letter in (b"a", b"b", b"c", b"d")]

        def replace_and_read(marker: bytes) -> bytes | None:
            store.write_marker(marker)
            return store.read_marker()

        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(replace_and_read, markers * 5)) <= set(markers)

    def test_the_marker_is_swapped_only_if_it_is_the_expected_one(self, store: Store) -> None:
        assert not store.swap_marker(b"another", b"first")
        assert store.swap_marker(_MARKER, b"second")
        assert not store.swap_marker(_MARKER, b"third")
        assert store.read_marker() == b"second"

    def test_checking_again_keeps_everything(self, store: Store) -> None:
        key = put_blob(store, b"kept")
        store.check()
        assert holds_exactly(store, key, b"kept")
        assert store.read_marker() == _MARKER

    @pytest.mark.parametrize("size", [0, 1, 256 * KIB, MIB - 1, MIB, MIB + 1, 4 * MIB, _MANY_FRAMES])
    def test_a_blob_reads_back_and_is_listed_with_its_size(self, store: Store, size: int) -> None:
        data = random.randbytes(size)
        key = put_blob(store, data)
        assert holds_exactly(store, key, data)
        assert list(store.scan()) == [(key, size)]

    @pytest.mark.parametrize("hint", [None, 0, 100 * MIB])
    def test_pieces_have_any_size_and_the_size_is_only_a_hint(self, store: Store, hint: int | None) -> None:
        key, data = new_key(), random.randbytes(13 * MIB)
        write_pieces(store.create(key, hint), data, [0, 1, 70_001, 0, MIB + 64, 3, 262_143]).commit()
        assert holds_exactly(store, key, data)

    def test_any_range_reads_as_bytes(self, store: Store) -> None:
        data = random.randbytes(3 * MIB)
        key = put_blob(store, data)
        edges = [0, 1, 256 * KIB - 64, 256 * KIB, MIB - 1, MIB, 2 * MIB + 1, len(data) - 1, len(data)]
        for first, end in itertools.combinations(edges, 2):
            piece = store.read(key, first, end)
            is_right = type(piece) is bytes and piece == data[first:end]
            assert is_right, (first, end)

    def test_a_range_past_the_end_is_short_or_empty(self, store: Store) -> None:
        key = put_blob(store, b"0123456789")
        assert store.read(key, 7, 64 * MIB) == b"789"
        assert store.read(key, 10, 11) == b""
        assert store.read(key, 1 << 36, (1 << 36) + 1) == b""

    def test_a_read_at_once_gives_the_start_of_the_range_or_nothing(self, store: Store) -> None:
        key = put_blob(store, data := random.randbytes(100))
        for first, end in ((0, 100), (7, 9), (90, 200), (100, 101)):
            piece = store.read_at_once(key, first, end)
            assert type(piece) is bytes
            assert data[first:end].startswith(piece)
        store.delete([key])
        assert [store.read_at_once(absent, 0, 100) for absent in (key, new_key())] == [b"", b""]

    @pytest.mark.parametrize("first", [0, 5 * MIB])
    def test_an_unknown_key_is_missing(self, store: Store, first: int) -> None:
        with pytest.raises(BlobMissingError):
            store.read(new_key(), first, first + 1)

    @pytest.mark.parametrize("size", [0, 10, _MANY_FRAMES])
    def test_an_aborted_write_is_cleaned_up_completely(self, store: Store, size: int) -> None:
        key = new_key()
        writer = write_pieces(store.create(key, None), bytes(size))
        writer.abort()
        writer.abort()
        store.discard_unfinished([key])
        assert list(store.delete([key])) == [key]
        assert list(store.scan()) == []
        with pytest.raises(BlobMissingError):
            store.read(key, 0, 1)

    def test_aborting_and_discarding_leave_a_committed_blob_alone(self, store: Store) -> None:
        key, data = new_key(), random.randbytes(2 * MIB)
        writer = write_pieces(store.create(key, None), data)
        writer.commit()
        writer.abort()
        store.discard_unfinished([key, new_key()])
        assert holds_exactly(store, key, data)

    def test_a_failed_write_starts_over_under_its_key(self, store: Store) -> None:
        key, data = new_key(), random.randbytes(14 * MIB)
        write_pieces(store.create(key, None), data[: 13 * MIB], [700_001]).abort()
        put_blob(store, data, key)
        assert holds_exactly(store, key, data)
        assert list(store.scan()) == [(key, len(data))]

    def test_a_write_whose_answer_was_lost_is_repeated(self, store: Store) -> None:
        key = put_blob(store, b"twice")
        put_blob(store, b"twice", key)
        assert list(store.scan()) == [(key, 5)]
        assert holds_exactly(store, key, b"twice")

    def test_a_delete_removes_only_its_keys_and_can_be_repeated(self, store: Store) -> None:
        kept = put_blob(store, b"kept")
        doomed = {put_blob(store, bytes(3 * MIB)), put_blob(store, b""), new_key()}
        for _ in range(2):
            assert set(store.delete(list(doomed))) == doomed
        assert list(store.delete([])) == []
        assert list(store.scan()) == [(kept, 4)]
        assert store.read_marker() == _MARKER
        for key in doomed:
            with pytest.raises(BlobMissingError):
                store.read(key, 0, 1)

    def test_more_than_a_page_of_blobs_is_listed_and_deleted(self, store: Store) -> None:
        with ThreadPoolExecutor(8) as pool:
            keys = list(pool.map(lambda _: put_blob(store, b"x"), range(1010)))
        assert sorted(store.scan()) == sorted((key, 1) for key in keys)
        assert set(store.delete(keys[:1000])) == set(keys[:1000])
        assert sorted(key for key, _ in store.scan()) == sorted(keys[1000:])

    def test_unfinished_writes_and_listings_block_nothing(self, store: Store) -> None:
        first = put_blob(store, b"first")
        writers = [write_pieces(store.create(new_key(), None), b"partial") for _ in range(40)]
        listings = [store.scan() for _ in range(40)]
        for listing in listings:
            next(listing)
        assert holds_exactly(store, put_blob(store, b"second"), b"second")
        assert list(store.delete([first])) == [first]
        for writer in writers:
            writer.abort()

    def test_one_writer_is_driven_from_changing_threads(self, store: Store) -> None:
        key, piece = new_key(), random.randbytes(MIB)
        writer = store.create(key, None)
        for step in [lambda: writer.write(piece)] * 6 + [writer.commit]:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(step).result()
        assert holds_exactly(store, key, piece * 6)

    def test_many_threads_write_read_and_delete_at_once(self, store: Store) -> None:
        def round_trip(size: int) -> bool:
            data = random.randbytes(size)
            key = put_blob(store, data)
            return holds_exactly(store, key, data) and list(store.delete([key])) == [key]

        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(round_trip, [100, 300 * KIB, 20 * KIB, MIB + 5] * 12))
        assert list(store.scan()) == []


class ServerConformance(StoreConformance):
    """For a store that has a server. Supply `unreachable_store` and `denied_store` too."""

    def test_a_server_that_is_down_is_unavailable_never_missing(self, unreachable_store: Store) -> None:
        assert error_kinds(unreachable_store) == dict.fromkeys(_CALLS, StoreUnavailableError)

    def test_wrong_credentials_are_denied_never_missing(self, denied_store: Store) -> None:
        assert error_kinds(denied_store) == dict.fromkeys(_CALLS, StoreDeniedError)
