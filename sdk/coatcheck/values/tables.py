"""Arrow tables as IPC streams."""

import io
from typing import Any

import pyarrow.ipc


def write_table(table: Any) -> bytes:
    with pyarrow.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table.combine_chunks())  # so that equal tables give equal bytes
    return file.getvalue()


def read_table(content: bytes) -> Any:
    table = pyarrow.ipc.open_stream(content).read_all()
    table.validate(full=True)  # Arrow trusts the offsets in what it reads
    return table
