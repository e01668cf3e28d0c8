"""Memory for a payload that is read whole."""

import io
import mmap
from collections.abc import Callable
from functools import cache

from coatcheck.units import MIB

_HUGE_PAGE = 2 * MIB


def buffer_of(size: int) -> io.BytesIO:
    """Once it is filled, `getvalue` gives its memory without a copy."""
    memory = bytes(size)
    # Faulting it in by small pages takes nearly as long as hashing it. NumPy gives the same advice for its arrays.
    if size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        _adviser()(memory)
    return io.BytesIO(memory)


@cache
def _adviser() -> Callable[[bytes], None]:
    import ctypes

    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def advise(memory: bytes) -> None:
        address = ctypes.cast(ctypes.c_char_p(memory), ctypes.c_void_p).value or 0
        skipped = -address % mmap.PAGESIZE
        madvise(address + skipped, len(memory) - skipped, mmap.MADV_HUGEPAGE)  # a refusal only costs time

    return advise
