"""Which codec writes a value, and what a reader gets who lacks it."""

import datetime as dt
import re
from fractions import Fraction

import numpy
import pandas
import pyarrow
import pytest

from coatcheck import Codec
from coatcheck.codecs import numpy_codec
from coatcheck.errors import UnsupportedValueError

FRACTION = Codec(Fraction, "application/x-fraction", lambda f: str(f).encode(), lambda b: Fraction(b.decode()))
VALUES = [
    (numpy.arange(3), "numpy_codec()"),
    (numpy.int64(3), "numpy_codec()"),
    (numpy.array([None]), "numpy_codec()"),
    (pandas.DataFrame({"a": [1]}), "pandas_codec()"),
    (pandas.Series([1]), "pandas_codec()"),
    (pyarrow.table({"a": [1]}), "arrow_codec()"),
]


@pytest.mark.parametrize("offload", [(), "/data"], ids=["inline", "stored"])
@pytest.mark.parametrize(("value", "codec"), VALUES, ids=lambda each: type(each).__name__)
def test_a_client_that_lacks_a_codec_is_told_which_and_can_ask_for_the_bytes(scientist, cc, value, codec, offload):
    with pytest.raises(UnsupportedValueError, match=re.escape(codec)):
        cc.wrap({"data": value})
    parcel = cc.unwrap(envelope := scientist.wrap({"id": 7, "data": value}, offload=offload))
    for read in (parcel.value, lambda: parcel.field("data")):
        with pytest.raises(UnsupportedValueError, match=re.escape(codec) + r".*field\('/data', bytes\)"):
            read()
    content = cc.get(envelope, "/data")
    assert parcel.field("/data", bytes) == scientist.unwrap(envelope).field("/data", bytes) == content
    assert parcel.value(dict[str, int | bytes]) == {"id": 7, "data": content}
    assert type(scientist.unwrap(cc.wrap(parcel)).value()["data"]) is type(value)


@pytest.mark.parametrize("offload", [(), ""], ids=["inline", "stored"])
def test_a_missing_codec_of_the_users_own_is_named_by_its_content_type(connect, offload):
    parcel = connect().unwrap(connect(codecs=[FRACTION]).wrap(Fraction(1, 3), offload=offload))
    with pytest.raises(UnsupportedValueError, match=r"application/x-fraction.*value\(bytes\)"):
        parcel.value()
    assert parcel.value(bytes) == b"1/3"


@pytest.mark.parametrize(
    "content_type",
    [
        None,
        "application/pdf",
        "Application/PDF; version=1.7",
        "image/webp",
        "application/gzip",
        "application/x-tar",
        "application/vnd.apache.parquet",
        "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
        "text/csv; charset=latin-1",
    ],
)
def test_a_file_that_was_put_reads_as_bytes(cc, content_type):
    envelope = cc.put(b"\xff", content_type=content_type)
    assert [cc.unwrap(each).value() for each in (envelope, cc.wrap([envelope]))] == [b"\xff", [b"\xff"]]


def test_a_subclass_goes_to_its_own_codec_though_its_parents_is_first(connect):
    def codec(kind):
        return Codec(
            kind, f"application/x-{kind.__name__}", lambda v: str(v).encode(), lambda b: kind.fromisoformat(b.decode())
        )

    client = connect(codecs=[codec(dt.date), codec(dt.datetime)])
    value = [dt.date(2027, 1, 5), dt.datetime(2027, 1, 5, 10, tzinfo=dt.UTC)]
    assert client.unwrap(client.wrap(value)).value() == value


def test_a_users_codec_goes_before_a_built_in_fallback(connect):
    own = Codec(numpy.generic, "application/x-number", lambda number: str(number).encode(), float)
    assert connect(codecs=[numpy_codec(), own]).wrap(numpy.int8(1)).payload.content_type == own.content_type


def test_a_codec_that_is_not_called_or_that_returns_no_bytes_is_an_error(connect):
    with pytest.raises(TypeError, match=r"numpy_codec\(\)"):
        connect(codecs=[numpy_codec])
    with pytest.raises(UnsupportedValueError, match="its codec failed"):
        connect(codecs=[Codec(Fraction, "application/x-fraction", int, Fraction)]).wrap(Fraction(3))
