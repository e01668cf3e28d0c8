"""Codecs for Arrow, pandas and NumPy: `Client(codecs=[numpy_codec()])`. Each needs its extra. None unpickles."""

from typing import Any

from coatcheck.values import content_types
from coatcheck.values.codecs import Codec
from coatcheck.values.tagged import TaggedFormat


def arrow_codec() -> Codec[Any]:
    """For tables."""
    import pyarrow

    from coatcheck.values.tables import read_table, write_table

    return Codec(pyarrow.Table, content_types.ARROW, write_table, read_table)


def pandas_codec() -> Codec[Any]:
    """For frames, series, indexes and scalars. A frame is an Arrow stream wherever that can keep it."""
    import pandas

    from coatcheck.values.frames import read_frame, write_frame, write_tagged
    from coatcheck.values.pandas_forms import TAGGED

    kinds: Any = pandas.DataFrame | pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    kinds |= pandas.Timestamp | pandas.Timedelta | pandas.Period | pandas.Interval | type(pandas.NA) | type(pandas.NaT)
    tagged = Codec(kinds, content_types.PANDAS_TAGGED, write_tagged, TAGGED.decode)
    return Codec(pandas.DataFrame, content_types.PANDAS, write_frame, read_frame, fallbacks=(tagged,))


def numpy_codec() -> Codec[Any]:
    """For arrays and scalars. Each is a .npy file wherever that can keep it."""
    import numpy

    from coatcheck.values import arrays

    def accepts(value: Any) -> bool:
        return isinstance(value, numpy.ndarray) or arrays.needs_codec(value)

    kinds: Any = numpy.ndarray | numpy.generic
    generic: Any = numpy.generic
    scalar = Codec(generic, content_types.NUMPY_SCALAR, arrays.write_scalar, arrays.read_scalar, accepts=accepts)
    tagged = Codec(kinds, content_types.NUMPY_TAGGED, arrays.TAGGED.encode, arrays.TAGGED.decode, accepts=accepts)
    of_pandas = Codec(  # such as a frame's `to_numpy()`
        numpy.ndarray,
        content_types.NUMPY_OF_PANDAS,
        lambda array: _pandas_format().encode(array),
        lambda content: _pandas_format().decode(content),
        accepts=arrays.has_pandas_cells,
    )
    fallbacks = (scalar, tagged, of_pandas)
    return Codec(numpy.ndarray, content_types.NUMPY, arrays.write_array, arrays.read_array, fallbacks=fallbacks)


def _pandas_format() -> TaggedFormat:
    """Imported late, as NumPy's users need not have pandas."""
    from coatcheck.values.pandas_forms import TAGGED

    return TAGGED
