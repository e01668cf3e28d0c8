"""NumPy arrays and scalars: as .npy where that keeps them, and otherwise in the tagged format."""

import io
import math
from contextlib import suppress
from typing import Any

import numpy

from coatcheck.units import MIB
from coatcheck.values.comparing import same, same_content
from coatcheck.values.tagged import PYTHON_FORMS, Form, TaggedFormat, attributes

_LARGEST_HEADER = 4 * MIB  # NumPy's own limit, 10 kB, is a few hundred named fields


def write_array(array: Any) -> bytes:
    if type(array) not in (numpy.ndarray, numpy.memmap) or array.dtype.hasobject or _has_metadata(array.dtype):
        raise ValueError(".npy cannot keep it")
    array = numpy.asarray(array, order="C")
    # `numpy.save` also takes the oldest version that fits, but warns about the others.
    for version in ((1, 0), (2, 0), (3, 0)):
        with suppress(ValueError):
            numpy.lib.format.write_array(file := io.BytesIO(), array, version, allow_pickle=False)
            content = file.getvalue()
            if array.dtype.kind != "V" or same(array, read_array(content)):
                return content
    raise ValueError(".npy cannot keep it")


def read_array(content: bytes) -> Any:
    return numpy.lib.format.read_array(io.BytesIO(content), allow_pickle=False, max_header_size=_LARGEST_HEADER)


def needs_codec(scalar: Any) -> bool:
    """`float64`, `str_` and `bytes_` are subclasses of Python's types, and travel as those do."""
    return not math.isfinite(scalar) if isinstance(scalar, float) else not isinstance(scalar, str | bytes)


def write_scalar(scalar: Any) -> bytes:
    content = write_array(numpy.asarray(scalar))
    if not same(scalar, read_scalar(content)):
        raise ValueError(".npy cannot keep it")
    return content


def read_scalar(content: bytes) -> Any:
    return read_array(content)[()]


def has_pandas_cells(array: Any) -> bool:
    return array.dtype == object and any(type(cell).__module__.startswith("pandas") for cell in array.flat)


def object_array(cells: list[Any]) -> Any:
    """`numpy.array` would take cells that are lists for another dimension."""
    return numpy.fromiter(cells, object, len(cells))


def _has_metadata(dtype: Any) -> bool:
    return bool(dtype.base.metadata) or any(_has_metadata(dtype.base[name]) for name in dtype.base.names or ())


def _dtype_parts(dtype: Any) -> list[Any]:
    if dtype.kind == "T":
        return ["T", {"coerce": dtype.coerce} | ({"na_object": dtype.na_object} if hasattr(dtype, "na_object") else {})]
    layout = dtype.subdtype or dtype.str
    if dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        layout = {
            "names": list(dtype.names),
            "formats": [field[0] for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    return [layout, {"metadata": dict(dtype.metadata)} if dtype.metadata else {}]


def _dtype(layout: Any, options: dict[str, Any]) -> Any:
    return numpy.dtypes.StringDType(**options) if layout == "T" else numpy.dtype(layout, **options)


def _array_parts(array: Any) -> list[Any]:
    dtype = array.dtype
    if dtype.names:  # field by field, which leaves out whatever is in the padding
        return [dtype, array.shape, [numpy.asarray(array)[name] for name in dtype.names]]
    return [dtype, array.shape, array.ravel().tolist() if dtype.hasobject else array.tobytes()]


def _array(dtype: Any, shape: tuple[int, ...], data: Any) -> Any:
    if dtype.names or not dtype.itemsize:
        array = numpy.zeros(shape, dtype)
        for name, field in zip(dtype.names or (), data, strict=True):
            array[name] = field
        return array
    flat = object_array(data).astype(dtype) if dtype.hasobject else numpy.frombuffer(data, dtype).copy()
    return flat.reshape(shape)


def _plain(array: Any) -> list[Any]:
    return [numpy.asarray(array)]


def _masked_parts(array: Any) -> list[Any]:
    # The default may not fit the dtype: it is 999999 for int8 too.
    is_default = same(array.fill_value, numpy.ma.array(array.data).fill_value)
    return [array.data, array.mask, None if is_default else array.fill_value, array.hardmask]


NUMPY_FORMS = PYTHON_FORMS | {
    "dtype": Form(numpy.dtype, _dtype_parts, _dtype),
    "array": Form(numpy.ndarray, _array_parts, _array),
    "scalar": Form(numpy.generic, _plain, lambda array: array[()]),
    # On Linux these have the dtypes of `int64` and `uint64`, and are other classes.
    "longlong": Form(numpy.longlong, lambda number: [int(number)], numpy.longlong),
    "ulonglong": Form(numpy.ulonglong, lambda number: [int(number)], numpy.ulonglong),
    "record": Form(numpy.record, _plain, lambda array: array.view(numpy.recarray)[()]),
    "records": Form(numpy.recarray, _plain, lambda array: array.view(numpy.recarray)),
    "matrix": Form(numpy.matrix, _plain, lambda array: array.view(numpy.matrix)),
    "masked": Form(type(numpy.ma.masked), attributes(), lambda: numpy.ma.masked),
    "masked array": Form(
        numpy.ma.MaskedArray,
        _masked_parts,
        lambda data, mask, fill, hard: numpy.ma.array(data, mask=mask, fill_value=fill, hard_mask=hard, shrink=False),
    ),
}
TAGGED = TaggedFormat(NUMPY_FORMS)


@same_content.register(numpy.ndarray)
@same_content.register(numpy.generic)
def _same_array(before: Any, after: Any) -> bool:
    before, after = numpy.asarray(before), numpy.asarray(after)
    if (before.dtype, before.shape) != (after.dtype, after.shape):
        return False
    if before.dtype.names is not None:
        return all(_same_array(before[name], after[name]) for name in before.dtype.names)
    if before.dtype.hasobject:
        return same(before.ravel().tolist(), after.ravel().tolist())
    equal = before == after
    return bool(equal.all() or (equal | ((before != before) & (after != after))).all())


@same_content.register(numpy.ma.MaskedArray)
def _same_masked_array(before: Any, after: Any) -> bool:
    return same(before.data, after.data) and same(*map(numpy.ma.getmaskarray, (before, after)))
