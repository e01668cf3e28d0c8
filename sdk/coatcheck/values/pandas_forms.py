"""How pandas objects are written in the tagged format, and compared."""

from datetime import UTC, datetime, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import numpy
import pandas
import pyarrow
from dateutil import relativedelta, tz  # type: ignore[import-untyped]
from pandas import arrays
from pandas.api.extensions import ExtensionArray, ExtensionDtype

from coatcheck.values.arrays import NUMPY_FORMS
from coatcheck.values.comparing import same, same_content
from coatcheck.values.tables import read_table, write_table
from coatcheck.values.tagged import Form, TaggedFormat, attributes

_OFFSETS = {name: getattr(pandas.offsets, name) for name in pandas.offsets.__all__}


def columns_of(frame: Any) -> list[Any]:
    return [_values(column) for _, column in frame.items()]


def levels_of(index: Any) -> list[Any]:
    return (
        [index.get_level_values(level) for level in range(index.nlevels)]
        if isinstance(index, pandas.MultiIndex)
        else [index]
    )


def _values(holder: Any) -> Any:
    """The NumPy or extension array of a series or an index."""
    return holder.to_numpy() if isinstance(holder.dtype, numpy.dtype) else holder.array


def _metadata(holder: Any) -> list[Any]:
    return [holder.attrs, holder.flags.allows_duplicate_labels]


def _with_metadata(holder: Any, attrs: dict[Any, Any], allows_duplicate_labels: bool) -> Any:
    holder.attrs, holder.flags.allows_duplicate_labels = attrs, allows_duplicate_labels
    return holder


def _series(values: Any, index: Any, name: Any, *metadata: Any) -> Any:
    return _with_metadata(pandas.Series(values, index, values.dtype, name), *metadata)


def _frame(columns: list[Any], index: Any, labels: Any, *metadata: Any) -> Any:
    series = {position: pandas.Series(values, dtype=values.dtype) for position, values in enumerate(columns)}
    frame = pandas.DataFrame(series, pandas.RangeIndex(len(index)))
    frame.index, frame.columns = index, labels
    return _with_metadata(frame, *metadata)


def _index(values: Any, name: Any, freq: Any) -> Any:
    index = pandas.Index(values, values.dtype, name=name, tupleize_cols=False)
    return index if freq is None or isinstance(index, pandas.PeriodIndex) else type(index)(index, freq=freq)


def _zoned(utc: Any, zone: tzinfo | None) -> Any:
    return utc if zone is None else utc.tz_localize("UTC").tz_convert(zone)


def _timestamp(utc: Any, zone: tzinfo | None, fold: int) -> Any:
    return _zoned(pandas.Timestamp(utc), zone) if zone or not fold else pandas.Timestamp(utc).replace(fold=fold)


def _datetime_parts(moment: datetime) -> Any:
    """The local zone is another on the reader's machine, so a time in it is written in UTC."""
    if isinstance(zone := moment.tzinfo, tz.tzlocal):
        moment = moment.astimezone(UTC).replace(tzinfo=zone)
    return NUMPY_FORMS["datetime"].parts(moment)


def _datetime(*parts: Any) -> Any:
    moment = NUMPY_FORMS["datetime"].build(*parts)
    return moment.replace(tzinfo=UTC).astimezone(moment.tzinfo) if isinstance(moment.tzinfo, tz.tzlocal) else moment


def _sparse_parts(array: Any) -> list[Any]:
    dense, places = array.to_dense(), array.sp_index.to_int_index().indices
    blank = numpy.delete(dense, places)[:1]
    return [len(dense), blank, places, dense[places], array.dtype.subtype, array.fill_value, array.kind]


def _sparse(length: int, blank: Any, places: Any, values: Any, dtype: Any, fill: Any, kind: str) -> Any:
    dense = numpy.resize(blank, length)
    dense[places] = values
    return arrays.SparseArray(dense, kind=kind, dtype=pandas.SparseDtype(dtype, fill))


def _offset_parts(offset: Any) -> list[Any]:
    options = {name: value for name, value in offset.kwds.items() if name != "calendar"}  # `holidays` has its days
    return [type(offset).__name__, offset.n, offset.normalize, options]


def _pytz_zone(name: str | None, minutes: int | None) -> Any:
    import pytz  # type: ignore[import-untyped]

    return pytz.timezone(name) if name else pytz.FixedOffset(minutes)


def _masked_parts(array: Any) -> list[Any]:
    return [array.to_numpy(array.dtype.numpy_dtype, na_value=array.dtype.type(0)), array.isna()]


def _arrow_parts(array: Any) -> list[Any]:
    return [write_table(pyarrow.table([pyarrow.array(array)], ["values"]))]


def _string_parts(array: Any) -> list[Any]:
    # By name, as pandas 2.2 has no `na_value` argument.
    return [array.to_numpy(object, na_value=None), array.dtype.storage, array.dtype.name]


def _strings(cells: Any, storage: str, name: str) -> Any:
    return pandas.array(cells, pandas.StringDtype(storage, *([numpy.nan] if name == "str" else [])))


def _extension_parts(array: Any) -> list[Any]:
    """Another library's type, which Arrow keeps if that library has told it how."""
    return [write_table(pyarrow.Table.from_pandas(pandas.DataFrame({"values": array})))]


# Tags and parts are stored, so they never change.
_FORMS = {
    "frame": Form(pandas.DataFrame, lambda f: [columns_of(f), f.index, f.columns, *_metadata(f)], _frame),
    "series": Form(pandas.Series, lambda s: [_values(s), s.index, s.name, *_metadata(s)], _series),
    "index": Form(pandas.Index, lambda index: [_values(index), index.name, getattr(index, "freq", None)], _index),
    "range index": Form(
        pandas.RangeIndex,
        attributes("name", "start", "stop", "step"),
        lambda name, *bounds: pandas.RangeIndex(*bounds, name=name),
    ),
    "multi index": Form(
        pandas.MultiIndex,
        lambda index: [list(index.levels), list(index.codes), list(index.names)],
        lambda levels, codes, names: pandas.MultiIndex(levels, codes, names=names),
    ),
    "categorical": Form(
        pandas.Categorical, attributes("codes", "categories", "ordered"), pandas.Categorical.from_codes
    ),
    "datetimes": Form(
        arrays.DatetimeArray,
        lambda array: [(array.tz_convert(None) if array.tz else array).to_numpy(), array.tz],
        lambda utc, zone: _zoned(pandas.array(utc), zone),
    ),
    "timedeltas": Form(arrays.TimedeltaArray, lambda array: [array.to_numpy()], pandas.array),
    "periods": Form(
        arrays.PeriodArray,
        lambda array: [array.asi8, array.dtype.name],
        lambda ordinals, name: arrays.PeriodArray(ordinals, pandas.PeriodDtype(name)),
    ),
    "intervals": Form(arrays.IntervalArray, attributes("left", "right", "closed"), arrays.IntervalArray.from_arrays),
    "sparse": Form(arrays.SparseArray, _sparse_parts, _sparse),
    "nullable integers": Form(arrays.IntegerArray, _masked_parts, arrays.IntegerArray),
    "nullable floats": Form(arrays.FloatingArray, _masked_parts, arrays.FloatingArray),
    "nullable booleans": Form(arrays.BooleanArray, _masked_parts, arrays.BooleanArray),
    "strings": Form(arrays.StringArray, _string_parts, _strings),
    "arrow strings": Form(arrays.ArrowStringArray, _string_parts, _strings),
    "arrow": Form(
        arrays.ArrowExtensionArray, _arrow_parts, lambda data: arrays.ArrowExtensionArray(read_table(data).column(0))
    ),
    "extension": Form(ExtensionArray, _extension_parts, lambda data: read_table(data).to_pandas()["values"].array),
    "extension dtype": Form(ExtensionDtype, lambda dtype: [pandas.array([], dtype)], lambda array: array.dtype),
    "datetime": Form(datetime, _datetime_parts, _datetime),
    "NA": Form(type(pandas.NA), attributes(), lambda: pandas.NA),
    "NaT": Form(type(pandas.NaT), attributes(), lambda: pandas.NaT),
    "timestamp": Form(pandas.Timestamp, attributes("asm8", "tz", "fold"), _timestamp),
    "pandas timedelta": Form(pandas.Timedelta, attributes("asm8"), pandas.Timedelta),
    "period": Form(
        pandas.Period, attributes("ordinal", "freq"), lambda ordinal, freq: pandas.Period(ordinal=ordinal, freq=freq)
    ),
    "interval": Form(pandas.Interval, attributes("left", "right", "closed"), pandas.Interval),
    "offset": Form(
        pandas.offsets.BaseOffset,
        _offset_parts,
        lambda name, n, normalize, options: _OFFSETS[name](n, normalize, **options),
    ),
    "weekday": Form(relativedelta.weekday, attributes("weekday", "n"), relativedelta.weekday),
    "dateutil utc": Form(tz.tzutc, attributes(), tz.tzutc),
    "dateutil local": Form(tz.tzlocal, attributes(), tz.tzlocal),
    "dateutil offset": Form(tz.tzoffset, lambda zone: [zone.tzname(None), zone.utcoffset(None)], tz.tzoffset),
    # `gettz` would open any path, so `ZoneInfo` checks the name first.
    "dateutil zone": Form(
        tz.tzfile, lambda zone: [zone._filename.rpartition("zoneinfo/")[2]], lambda name: tz.gettz(ZoneInfo(name).key)
    ),
    "pytz zone": Form(tzinfo, lambda zone: [zone.zone, getattr(zone, "_minutes", None)], _pytz_zone),
}
TAGGED = TaggedFormat(NUMPY_FORMS | _FORMS)


@same_content.register(pandas.DataFrame)
def _same_frame(before: Any, after: Any) -> bool:
    return all(map(_same_index, before.axes, after.axes)) and same(
        [_metadata(before), columns_of(before)], [_metadata(after), columns_of(after)]
    )


@same_content.register(pandas.Series)
def _same_series(before: Any, after: Any) -> bool:
    return _same_index(before.index, after.index) and same(
        [before.name, _metadata(before), _values(before)], [after.name, _metadata(after), _values(after)]
    )


@same_content.register(pandas.Index)
def _same_index(before: Any, after: Any) -> bool:
    """As in pandas, a range is the same as the integers in it."""
    if not same(list(before.names), list(after.names)):
        return False
    if isinstance(before, pandas.RangeIndex) and isinstance(after, pandas.RangeIndex):
        return bool(before.equals(after))
    if isinstance(before, pandas.MultiIndex):
        return isinstance(after, pandas.MultiIndex) and same(
            *([_values(level) for level in levels_of(index)] for index in (before, after))
        )
    return getattr(before, "freq", None) == getattr(after, "freq", None) and same(_values(before), _values(after))


@same_content.register(ExtensionArray)
def _same_extension_array(before: Any, after: Any) -> bool:
    # To Arrow, NaN differs from NaN.
    return before.dtype == after.dtype and (before.equals(after) or same(list(before), list(after)))


@same_content.register(arrays.DatetimeArray)
def _same_datetimes(before: Any, after: Any) -> bool:
    named = isinstance(before.tz, timezone)  # equal offsets are equal zones, whatever their names
    return before.dtype == after.dtype and before.equals(after) and (not named or str(before.tz) == str(after.tz))


@same_content.register(pandas.Categorical)
def _same_categorical(before: Any, after: Any) -> bool:
    return _same_index(before.categories, after.categories) and same(
        [before.ordered, before.codes], [after.ordered, after.codes]
    )


@same_content.register(arrays.SparseArray)
def _same_sparse_array(before: Any, after: Any) -> bool:
    return before.dtype == after.dtype and same(before.to_dense(), after.to_dense())
