"""`redis://` and `rediss://`: a blob is one hash of numbered chunks, so it is evicted or deleted whole."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from coatcheck.units import MIB
from coatcheck_stores.chunks import CHUNK_SIZE, Chunks, ChunkWriter, chunk_numbers, join_chunks
from coatcheck_stores.errors import (
    BlobMissingError,
    StoreConfigError,
    StoreDeniedError,
    StoreFullError,
    StoreUnavailableError,
)
from coatcheck_stores.interface import MARKER_NAME, Store, StoredObject, Writer
from coatcheck_stores.redis_checks import needs_waitaof, require_durable, require_single_primary
from coatcheck_stores.url_parts import duration_option, flag_option, split_url
from coatcheck_stores.urls import url_options

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SIZE_FIELD = "size"
_CHUNKS_PER_FETCH = 64
# A full Redis lets a script finish once it has written. A sweep must update the marker to free room.
_SET_EVEN_WHEN_FULL = "redis.call('UNLINK', KEYS[1]) return redis.call('SET', KEYS[1], ARGV[1])"
_SWAP = f"if redis.call('GET', KEYS[1]) == ARGV[2] then {_SET_EVEN_WHEN_FULL} end"


class RedisStore(Store):
    read_size = 2 * MIB
    read_parallelism = 2

    def __init__(self, url: str) -> None:
        parts = split_url(url)
        uses_tls = parts.scheme == "rediss"
        options = url_options(url, "prefix", "cache", "max_ttl", "timeout", *_TLS_OPTIONS * uses_tls)
        self.volatile = flag_option(options, "cache")
        self.max_ttl = duration_option(options, "max_ttl")
        if self.volatile and self.max_ttl is None:
            raise StoreConfigError("cache=true needs max_ttl, the longest hold that may be lost: max_ttl=1h")
        if not parts.hostname or not re.fullmatch(r"/?[0-9]*", parts.path):
            raise StoreConfigError("a Redis store's URL is redis://[user:password@]host[:port][/database]")
        self._prefix = options.get("prefix", "coatcheck:")
        self._timeout = duration_option(options, "timeout") or 5
        tls: dict[str, Any] = {name: options[name] for name in _TLS_OPTIONS if name in options}
        self._client: Any = redis.Redis(
            host=parts.hostname,
            port=parts.port or 6379,
            db=int(parts.path[1:] or 0),
            username=unquote(parts.username or "") or None,
            password=unquote(parts.password or "") or None,
            ssl=uses_tls,
            protocol=2,
            socket_timeout=self._timeout,
            socket_connect_timeout=self._timeout,
            retry=Retry(NoBackoff(), 0),
            max_connections=10_000,  # the pool fails rather than waits; our callers' threads are the limit
            **tls,
        )

    def check(self) -> None:
        with _classified():
            facts = self._client.info()
            require_single_primary(facts)
            if not self.volatile:
                require_durable(facts)
            _ = self._needs_waitaof

    def create(self, key: str, size: int | None) -> Writer:
        return ChunkWriter(partial(self._save, key), partial(self._count, key))

    def read(self, key: str, start: int, end: int) -> bytes:
        wanted = chunk_numbers(start, end)
        found: dict[int, bytes] = {}
        for first in wanted[::_CHUNKS_PER_FETCH]:
            numbers = range(first, min(first + _CHUNKS_PER_FETCH, wanted.stop))
            with _classified():
                size, *chunks = self._client.hmget(self._prefix + key, [_SIZE_FIELD, *numbers])
            if size is None:
                raise BlobMissingError(key)
            found.update((n, chunk) for n, chunk in zip(numbers, chunks, strict=True) if chunk is not None)
            if None in chunks:
                break
        return join_chunks(found, start, end)

    def delete(self, keys: Sequence[str]) -> Collection[str]:
        if keys:
            self._run_durably("UNLINK", *(self._prefix + key for key in keys))
        return keys

    def scan(self) -> Iterator[StoredObject]:
        prefix = self._prefix.encode()
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + b"*"
        seen = {prefix + MARKER_NAME.encode()}  # SCAN may give a name twice
        cursor = None
        while cursor != 0:
            with _classified():
                cursor, page = self._client.scan(cursor or 0, match=pattern, count=1000)
                names = list(set(page) - seen)
                sizes = self._sizes(names)
            seen.update(names)
            for name, size in sizes.items():
                yield StoredObject(name.removeprefix(prefix).decode(errors="backslashreplace"), size)

    def read_marker(self) -> bytes | None:
        with _classified():
            marker: bytes | None = self._client.get(self._prefix + MARKER_NAME)
        return marker

    def write_marker(self, marker: bytes) -> None:
        self._run_durably("EVAL", _SET_EVEN_WHEN_FULL, 1, self._prefix + MARKER_NAME, marker)

    def swap_marker(self, expected: bytes, marker: bytes) -> bool:
        return self._run_durably("EVAL", _SWAP, 1, self._prefix + MARKER_NAME, marker, expected) is not None

    def close(self) -> None:
        self._client.close()

    @cached_property
    def _needs_waitaof(self) -> bool:
        return not self.volatile and needs_waitaof(self._client)

    def _save(self, key: str, chunks: Chunks) -> None:
        last = max(chunks)
        fields = (part for field in chunks.items() for part in field)
        size = last * CHUNK_SIZE + len(chunks[last])
        self._run_durably("HSET", self._prefix + key, *fields, _SIZE_FIELD, size)

    def _count(self, key: str) -> int:
        with _classified():
            return int(self._client.hlen(self._prefix + key)) - 1  # less the size

    def _sizes(self, names: list[bytes]) -> dict[bytes, int]:
        """Foreign values count as empty, and names that have just gone are left out."""
        pipeline = self._client.pipeline(transaction=False)
        for name in names:
            pipeline.hget(name, _SIZE_FIELD).exists(name)
        replies = pipeline.execute(raise_on_error=False)
        return {
            name: int(size) if isinstance(size, bytes) and size.isdigit() else 0
            for name, size, exists in zip(names, replies[::2], replies[1::2], strict=True)
            if exists
        }

    def _run_durably(self, *command: object) -> object:
        with _classified():
            if not self._needs_waitaof:
                return self._client.execute_command(*command)
            # WAITAOF covers the writes of its own connection only.
            with self._client.client() as connection:
                reply = connection.execute_command(*command)
                synced, _ = connection.waitaof(1, 0, max(1, int(self._timeout * 800)))
            if not synced:
                raise StoreUnavailableError("Redis did not sync the write to disk in time")
            return reply


@contextmanager
def _classified() -> Iterator[None]:
    try:
        yield
    except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
        raise StoreDeniedError(f"Redis: {error}") from None
    except (redis.RedisError, OSError) as error:
        is_full = isinstance(error, redis.OutOfMemoryError) or "No space left on device" in str(error)
        raise (StoreFullError if is_full else StoreUnavailableError)(f"Redis: {error}") from None
