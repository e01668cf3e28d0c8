"""Data frames as Arrow streams, with a note in the schema of what Arrow alone would lose."""

import base64
import json
from typing import Any

import pandas
import pyarrow

from coatcheck.values.arrays import object_array
from coatcheck.values.comparing import same
from coatcheck.values.pandas_forms import TAGGED, columns_of, levels_of
from coatcheck.values.tables import read_table, write_table

_NOTE = b"coatcheck"


def write_frame(frame: Any) -> bytes:
    """Raises `ValueError` for a frame that Arrow cannot keep."""
    try:
        table = _as_table(frame)
        if same(frame, back := read_frame(content := write_table(table))):
            return content
        note = base64.b64encode(TAGGED.encode(_note(frame, back)))
        noted = table.replace_schema_metadata({**table.schema.metadata, _NOTE: note})
        if same(frame, read_frame(content := write_table(noted))):
            return content
    except MemoryError:
        raise
    except Exception as error:  # Arrow and pandas raise many kinds, and quote the data
        raise ValueError(f"Arrow cannot keep it ({type(error).__name__})") from None
    raise ValueError("Arrow cannot keep it")


def read_frame(content: bytes) -> Any:
    table = read_table(content)
    frame = table.to_pandas()
    for position, field in enumerate(table.schema):
        if pyarrow.types.is_dictionary(field.type) and position < frame.shape[1]:  # Arrow's codes are read-only
            frame.isetitem(position, frame.iloc[:, position].copy())
    if (written := (table.schema.metadata or {}).get(_NOTE)) is None:
        return frame
    note = TAGGED.decode(base64.b64decode(written))
    for position, blank in note["objects"].items():
        cells = object_array([blank if cell is None else cell for cell in table.column(position).to_pylist()])
        frame.isetitem(position, pandas.Series(cells, frame.index, object))
    for axis, freq in note["freq"].items():
        index = frame.axes[axis]
        frame = frame.set_axis(type(index)(index, freq=freq), axis=axis)
    frame.attrs = note["attrs"]
    frame.flags.allows_duplicate_labels = note["allows_duplicate_labels"]
    return frame


def write_tagged(value: Any) -> bytes:
    """The refusal of a frame names the column at fault."""
    try:
        return TAGGED.encode(value)
    except ValueError:
        if isinstance(value, pandas.DataFrame):
            for label, column in zip(value.columns, columns_of(value), strict=True):
                try:
                    TAGGED.encode(column)
                except ValueError as error:
                    raise ValueError(f"in column {label!r:.80}, {error}") from None
        raise


def _as_table(frame: Any) -> Any:
    """Steers clear of Arrow's warnings about losses, as the caller suffers none."""
    if any(name is not None and not isinstance(name, str) for name in frame.index.names) and not isinstance(
        frame.index, pandas.RangeIndex
    ):
        raise ValueError("Arrow's index names are strings")
    if any("mixed" in level.inferred_type for level in levels_of(frame.columns)):
        raise ValueError("Arrow's column labels have one type")
    try:
        json.dumps(frame.attrs)
    except (TypeError, ValueError):
        frame = frame.copy(deep=False)
        frame.attrs = {}
    return pyarrow.Table.from_pandas(frame)


def _note(frame: Any, back: Any) -> dict[str, Any]:
    """`objects` has the columns to read as Python objects, each with its blank: None, NaN, NA or NaT."""
    pairs = enumerate(zip(columns_of(frame), columns_of(back), strict=True))
    return {
        "objects": {
            position: next(iter(before[pandas.isna(before)]), None)
            for position, (before, after) in pairs
            if before.dtype == object and not same(before, after)
        },
        "freq": {
            axis: index.freq
            for axis, index in enumerate(frame.axes)
            if isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex) and index.freq is not None
        },
        "attrs": frame.attrs,
        "allows_duplicate_labels": frame.flags.allows_duplicate_labels,
    }
