import time
from datetime import datetime

import numpy
import pandas
import pytest
from dateutil import tz
from pydantic import BaseModel

from coatcheck import Client
from coatcheck.codecs import pandas_codec
from coatcheck.values.arrays import TAGGED


@pytest.fixture
def science():
    return Client("unused", codecs=[pandas_codec()])


def test_a_local_time_is_the_same_instant_on_a_machine_in_another_zone(science, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT")
        time.tzset()
        sent = datetime(2024, 6, 1, 12, tzinfo=tz.tzlocal())
        envelope, instant = science.wrap(pandas.DataFrame({"t": [sent, "never"]})), sent.timestamp()
    time.tzset()
    assert science.unwrap(envelope).value().t[0].timestamp() == instant


def test_scalars_travel_and_a_models_time_is_still_text(science):
    class Event(BaseModel):
        at: datetime

    now = pandas.Timestamp("2027-01-05T10:00:00.000001Z")
    sent = [now, pandas.Timedelta(5), pandas.Period("2027Q1"), pandas.Interval(0, 1), pandas.NA, pandas.NaT]
    assert repr(science.unwrap(science.wrap(sent)).value()) == repr(sent)
    assert science.wrap(Event(at=now)).payload.data == {"at": "2027-01-05T10:00:00.000001Z"}


def test_a_categorical_column_can_be_changed(science):
    frame = science.unwrap(science.wrap(pandas.DataFrame({"c": pandas.Categorical(["x", "y"])}))).value()
    frame.loc[0, "c"] = "y"
    assert list(frame.c) == ["y", "y"]


def test_a_sparse_frame_stays_small(science):
    frame = pandas.get_dummies(numpy.arange(5000) % 20, sparse=True, dtype=float)
    envelope = science.wrap(frame)  # inline, where its 800 kB of cells would not fit
    assert science.unwrap(envelope).value().equals(frame)


@pytest.mark.parametrize(
    "line",
    [
        '{"bytearray":[300000000]}',
        '{"counter":[{"range":[0,2000000,1]}]}',
        '{"fraction":["1e4000000"]}',
        '[{"bytes":[0,4]},{"bytes":[0,4]}]',
    ],
)
def test_parts_that_no_writer_gives_are_refused(line):
    with pytest.raises((TypeError, ValueError)):
        TAGGED.decode(line.encode() + b"\ntail")
