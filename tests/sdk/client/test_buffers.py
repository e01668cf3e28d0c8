import os
import tracemalloc

import pytest

from coatcheck.client.buffers import buffer_of
from coatcheck.units import MIB


@pytest.mark.parametrize("size", [MIB + 1, 8 * MIB + 1], ids=["small pages", "huge pages"])
def test_a_filled_buffer_gives_its_bytes_without_a_copy(size):
    content = memoryview(os.urandom(size))
    buffer_of(size)  # its imports are not counted
    tracemalloc.start()
    try:
        buffer = buffer_of(size)
        for start in range(0, size, MIB):
            buffer.write(content[start : start + MIB])
        filled, peak = buffer.getvalue(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert filled == content
    assert peak < 1.5 * size
