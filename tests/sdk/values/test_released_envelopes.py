"""Engines compare envelopes on replay, so a value keeps the one that version 0.1.0 gave it."""

import collections
import datetime as dt
import decimal
import hashlib
import io
import json
import random
from fractions import Fraction
from pathlib import Path

import numpy
import pandas
import pyarrow
import pytest
from pydantic import BaseModel, Field

from coatcheck import Claim, Codec
from coatcheck.codecs import numpy_codec

RELEASED = Path(__file__).with_name("released_envelopes.json")
CODECS = [numpy_codec(), Codec(Fraction, "application/x-fraction", lambda f: str(f).encode(), None)]


class Invoice(BaseModel):
    number: int = Field(alias="invoiceNumber")
    issued: dt.datetime = dt.datetime(2027, 1, 5, tzinfo=dt.UTC)
    total: decimal.Decimal = decimal.Decimal("0.10")
    tags: frozenset[str] = frozenset("abc")
    by_line: dict[int, float] = {10: 0.5, 9: 1}
    scan: Claim[bytes] | None = None
    note: str = Field("stays behind", exclude=True)


class CamelInvoice(Invoice, serialize_by_alias=True):
    pass


def scans(count, size):
    return [random.Random(number).randbytes(size) for number in range(count)]


VALUES = {
    "a model": lambda: Invoice(invoiceNumber=1, scan=b"%PDF"),
    "a model that dumps by alias": lambda: CamelInvoice(invoiceNumber=1, scan=b"%PDF" * 99_000),
    "an ordered dict in sorted order": lambda: collections.OrderedDict(a=1, b=2),
    "a codec's value": lambda: {"third": Fraction(1, 3)},
    "arrays": lambda: [numpy.eye(3, 2, dtype="<f4").T, numpy.array(1), numpy.ones(2, "i4,U2"), numpy.arange(99_000)],
    "NumPy scalars that are Python's too": lambda: [numpy.float64(1.5), numpy.str_("a"), numpy.bytes_(b"a")],
    "5,000 fields of 200 bytes": lambda: scans(5000, 200),
    "4,000 fields of 2 kB": lambda: scans(4000, 2000),
    "5,000 equal fields of 2 kB": lambda: scans(1, 2000) * 5000,
    "100 equal fields of 20 kB": lambda: scans(1, 20_000) * 100,
    "64 fields of 20 kB among small ones": lambda: scans(64, 20_000) + scans(3000, 200),
    "70 fields of 5 kB, of which few must go": lambda: scans(70, 5000),
    "70 fields of 300 kB": lambda: scans(70, 300_000),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_keeps_its_released_envelope(shared_service, name):
    with shared_service.client(tenant="released", codecs=CODECS) as client:
        message = client.wrap(VALUES[name]()).to_json()
    assert hashlib.sha256(message).hexdigest() == json.loads(RELEASED.read_text())[name]


@pytest.mark.parametrize(
    "frame",
    [
        pandas.read_csv(io.StringIO("id,name,price,day\n1,a,0.5,2027-01-05\n2,,,\n"), parse_dates=["day"]),
        pandas.DataFrame(numpy.eye(2)),
        pandas.DataFrame({"kind": pandas.Categorical(["a"]), "n": pandas.array([None], "Int8"), "raw": [b"x"]}, ["r"]),
        pandas.DataFrame({"n": 1}, pandas.MultiIndex.from_product([pandas.date_range("2027", periods=2), ["b", "a"]])),
    ],
    ids=["from a CSV", "numbered columns", "extension types", "two index levels"],
)
def test_a_frame_that_arrow_keeps_is_arrows_own_stream(scientist, frame):
    """The stream names the versions of Arrow and pandas, so it is made here as 0.1.0 made it."""
    table = pyarrow.Table.from_pandas(frame)
    with pyarrow.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table.combine_chunks())
    payload = scientist.wrap(frame).payload
    assert payload.content() == file.getvalue()
    assert (payload.content_type, payload.schema_hint) == ("application/vnd.apache.arrow.stream; of=pandas", None)
