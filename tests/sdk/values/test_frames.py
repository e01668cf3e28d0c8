"""Frames, series and indexes read back with their dtypes, labels, cells and metadata."""

import collections
import datetime as dt
import decimal
import io
import pathlib

import dateutil.tz
import numpy
import pandas
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as generated

from coatcheck.errors import UnsupportedValueError
from tests.sdk.values.generating import CELLS, SCALAR_KINDS, TEXT, containers_of, examples, objects, spelled

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMALL = st.integers(0, 100)
UNITS = st.sampled_from(["s", "ms", "us", "ns"])
ZONES = st.sampled_from(
    [
        None,
        "UTC",
        "Europe/Berlin",
        "dateutil/America/New_York",
        dateutil.tz.tzutc(),
        dateutil.tz.tzoffset(None, 3600),
        dt.timezone(dt.timedelta(hours=-3), "BRT"),
    ]
)
FREQUENCIES = st.sampled_from(
    [
        *("D", "2h", "15min", "B", "W-MON", "MS", "QE-NOV", "YE", "SME", "WOM-2TUE", "-1D"),
        pandas.DateOffset(months=1, days=2),
        pandas.offsets.CustomBusinessDay(holidays=["2026-10-26"], weekmask="Mon Tue Sat"),
        pandas.offsets.BusinessHour(start="08:00"),
    ]
)
BLANKS = st.sampled_from([None, numpy.nan, pandas.NA, pandas.NaT])
PANDAS_CELLS = st.sampled_from(
    [
        pandas.Timestamp("2026-01-05 10:00:00.000000001"),
        pandas.Timestamp("2026-10-25 01:30Z").tz_convert("Europe/Berlin"),
        pandas.Timedelta(1),
        pandas.Period("2026Q1"),
        pandas.Interval(0, 1.5),
        pandas.offsets.MonthEnd(2),
        pandas.Int8Dtype(),
        numpy.dtype("f4"),
        pathlib.Path("a/b"),
        pathlib.PureWindowsPath("C:/a"),
        collections.Counter("aab"),
    ]
)
NAMES = st.sampled_from([None, None, "a", "b", "", "__index_level_0__", 0, ("a", 1), dt.date(2026, 1, 5)])
ATTRS = st.just({}) | st.dictionaries(st.sampled_from(["unit", 1]), CELLS)
EXTENSION_DTYPES = [
    *((name, SMALL) for name in ("Int8", "UInt16", "Int32", "Float32", "int64[pyarrow]")),
    ("Int64", st.integers(-(2**63), 2**63 - 1)),
    ("UInt64", st.integers(0, 2**64 - 1)),
    *((name, st.floats()) for name in ("Float64", "double[pyarrow]", "Sparse[float64]")),
    *((name, st.booleans()) for name in ("boolean", "bool[pyarrow]")),
    *((name, TEXT) for name in ("str", "string[python]", "string[pyarrow]", "large_string[pyarrow]")),
    (pandas.StringDtype("python", numpy.nan), TEXT),
    (pandas.ArrowDtype(pyarrow.string()), TEXT),
    (pandas.ArrowDtype(pyarrow.dictionary(pyarrow.int8(), pyarrow.string())), TEXT),
    (pandas.ArrowDtype(pyarrow.list_(pyarrow.int32())), st.lists(SMALL, max_size=2)),
    (pandas.ArrowDtype(pyarrow.struct({"n": pyarrow.int8()})), st.fixed_dictionaries({"n": SMALL})),
    (pandas.ArrowDtype(pyarrow.decimal128(5, 2)), st.decimals(0, 9, places=2)),
    ("date32[pyarrow]", st.dates()),
    *((f"period[{unit}]", st.sampled_from(["2026-01-05", "1969-12-31"])) for unit in ("D", "M", "Q-NOV", "2h")),
]


def exactly(size, members):
    return st.lists(members, min_size=size, max_size=size)


@st.composite
def times(draw, size):
    ticks = draw(exactly(size, st.integers(-(10**9), 2 * 10**9) | st.sampled_from([1792888200, 1792891800, "NaT"])))
    naive, zone = pandas.array(numpy.array(ticks, f"M8[{draw(UNITS)}]")), draw(ZONES)
    return naive if zone is None else naive.tz_localize("UTC").tz_convert(zone)


@st.composite
def extension_arrays(draw, size):
    dtype, cells = draw(st.sampled_from(EXTENSION_DTYPES))
    return pandas.array(draw(exactly(size, cells | st.none())), dtype)


@st.composite
def categoricals(draw, size):
    categories = draw(
        st.sampled_from(
            [
                ["low", "high", "unused"],
                [3, 1, 2],
                [1, "a", (2, 3)],
                pandas.Index(["a", "b", "c"], object),
                pandas.array([1, 2, 3], "Int8"),
                pandas.interval_range(0, 3),
                pandas.date_range("2026", periods=3, tz="Europe/Berlin"),
            ]
        )
    )
    return pandas.Categorical.from_codes(draw(exactly(size, st.integers(-1, 2))), categories, draw(st.booleans()))


@st.composite
def intervals(draw, size):
    days = pandas.date_range("2026", periods=size + 1, tz=draw(ZONES))
    breaks = draw(st.sampled_from([numpy.arange(size + 1), numpy.arange(size + 1) / 3, days]))
    return pandas.arrays.IntervalArray.from_breaks(breaks, draw(st.sampled_from(["left", "right", "both", "neither"])))


@st.composite
def object_columns(draw, size):
    """Mostly of one kind, which Arrow will take and may change."""
    kind = draw(st.sampled_from([*SCALAR_KINDS, PANDAS_CELLS, CELLS]))
    kind = draw(st.sampled_from([kind, kind, kind, *containers_of(kind | st.none())]))
    return objects(draw(exactly(size, kind | st.just(draw(BLANKS)))))


def columns(size):
    numbers = st.sampled_from(["?", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", "c16", "m8[s]", "m8[ns]"])
    sparse = exactly(size, st.integers(0, 2)).map(
        lambda cells: pandas.arrays.SparseArray(cells, fill_value=1, kind="block", dtype="i8")
    )
    common = [generated.arrays(numbers, size), extension_arrays(size), object_columns(size)]
    return st.one_of(*common, times(size), categoricals(size), intervals(size), sparse)


@st.composite
def flat_indexes(draw, size):
    small = st.sampled_from(["?", "i1", "i8", "u8", "f4", "f8", "m8[s]"])
    labels = st.one_of(
        generated.arrays(small, size),
        exactly(size, st.sampled_from("ab")).map(lambda cells: pandas.array(cells, "str")),
        exactly(size, st.sampled_from([1, 2, None])).map(lambda cells: pandas.array(cells, "Int64")),
        exactly(size, st.sampled_from(["a", 1, None, (1, 2), dt.date(2026, 1, 5)])).map(objects),
        times(size),
        categoricals(size),
        intervals(size),
    )
    index = draw(
        st.one_of(
            st.sampled_from([pandas.RangeIndex(size), pandas.RangeIndex(9, 9 - 2 * size, -2)]),
            labels.map(lambda values: pandas.Index(values, values.dtype, tupleize_cols=False)),
            st.builds(pandas.date_range, st.just("2026-10-24"), periods=st.just(size), freq=FREQUENCIES, tz=ZONES),
            st.sampled_from(
                [pandas.timedelta_range(0, periods=size, freq="h"), pandas.period_range("2026", periods=size, freq="M")]
            ),
        )
    )
    return index.set_names([draw(NAMES)])


def indexes(size):
    return flat_indexes(size) | st.lists(flat_indexes(size), min_size=1, max_size=2).map(pandas.MultiIndex.from_arrays)


@st.composite
def frames(draw):
    """Each part is often the plain one, so that a frame has one oddity as often as several."""
    rows, width = draw(st.integers(0, 4)), draw(st.sampled_from([1, 1, 2, 3, 0]))
    arrays = draw(exactly(width, columns(rows)))
    frame = pandas.DataFrame({n: pandas.Series(each, dtype=each.dtype) for n, each in enumerate(arrays)}, range(rows))
    frame.columns = draw(indexes(width)) if draw(st.integers(0, 3)) == 3 else list("abc")[:width]
    if draw(st.booleans()):
        frame.index = draw(indexes(rows))
    frame.attrs = draw(ATTRS)
    if frame.index.is_unique and frame.columns.is_unique and draw(st.integers(0, 5)) == 5:
        frame.flags.allows_duplicate_labels = False
    return frame


def assert_same_index(back, index):
    pandas.testing.assert_index_equal(back, index, exact="equiv")
    assert (spelled(list(back)), spelled(list(back.names))) == (spelled(list(index)), spelled(list(index.names)))
    assert getattr(back, "freq", None) == getattr(index, "freq", None)


def assert_same_series(back, series):
    assert (type(back), back.dtype, back.flags) == (pandas.Series, series.dtype, series.flags)
    assert spelled([back.attrs, list(back.array)]) == spelled([series.attrs, list(series.array)])
    if series.dtype == "category":
        assert_same_index(back.cat.categories, series.cat.categories)
    assert_same_index(back.index, series.index)


def assert_same_frame(back, frame):
    assert (type(back), back.flags, spelled(back.attrs)) == (pandas.DataFrame, frame.flags, spelled(frame.attrs))
    assert_same_index(back.index, frame.index)
    assert_same_index(back.columns, frame.columns)
    for (_, column), (_, original) in zip(back.items(), frame.items(), strict=True):
        assert_same_series(column, original)


@examples(500)
@given(frames())
def test_any_frame_reads_back_the_same(sent, frame):
    assert_same_frame(sent(frame), frame)


@examples(150)
@given(columns(3), indexes(3), NAMES, ATTRS)
def test_any_series_and_index_read_back_the_same(sent, values, index, name, attrs):
    series = pandas.Series(values, index, values.dtype, name)
    series.attrs = attrs
    assert_same_series(back := sent(series), series)
    assert spelled(back.name) == spelled(name)
    assert_same_index(sent(index), index)


@pytest.mark.parametrize(
    "frame",
    [
        pandas.DataFrame({"tags": [["a", "b"], [], None], "scores": [[1, None], [2], [3]]}),
        pandas.read_csv(io.StringIO("id,paid\n1,true\n2,false\n3,\n")),
        pandas.DataFrame({"n": [1, 2]}, pandas.date_range("2026", periods=2)),
        pandas.DataFrame({"names": ["a", None]}, dtype=object),
    ],
    ids=["lists", "true, false and blank", "a frequency", "strings as objects"],
)
def test_an_everyday_frame_reads_back_equal_and_is_still_an_arrow_stream(scientist, frame):
    parcel = scientist.unwrap(scientist.wrap(frame, offload=""))
    assert_same_frame(parcel.value(), frame)
    pandas.testing.assert_frame_equal(parcel.value(), frame, check_exact=True)
    assert pyarrow.ipc.open_stream(parcel.value(bytes)).read_all().equals(pyarrow.Table.from_pandas(frame))


def test_the_arrays_that_pandas_hands_out_read_back_the_same(sent):
    frame = pandas.DataFrame({"kind": pandas.Categorical(["a"]), "at": pandas.to_datetime(["2026-01-05"])})
    pandas.testing.assert_extension_array_equal(sent(frame["kind"].unique()), frame["kind"].unique())
    assert spelled(sent(frame.to_numpy()).tolist()) == spelled(frame.to_numpy().tolist())


@pytest.mark.parametrize(
    "cells",
    [[decimal.Decimal("1.5"), decimal.Decimal("1.25")], [{"n": 1}, {"n": None}], [{"a": 1}, {"b": 2}], [[1], [1.5]]],
    ids=str,
)
def test_cells_that_arrow_would_make_alike_stay_as_they_were(sent, cells):
    assert repr(list(sent(pandas.DataFrame({"cells": cells}))["cells"])) == repr(cells)


@pytest.mark.parametrize("cell", [collections.namedtuple("Login", "password")("hunter2"), iter(["hunter2"])], ids=type)
def test_a_cell_that_only_pickle_could_keep_is_refused_by_path_and_column_and_not_quoted(scientist, cell):
    with pytest.raises(UnsupportedValueError, match=r"'/frames/0'.*column 'login'") as refusal:
        scientist.wrap({"frames": [pandas.DataFrame({"id": [1], "login": objects([cell])})]})
    assert "hunter2" not in str(refusal.value) + str(refusal.value.__cause__)
