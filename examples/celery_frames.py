"""Data frames in Celery tasks, adopted in a rolling deploy.

Set CELERY_BROKER_URL and CELERY_RESULT_BACKEND. PHASE stands for the release that a process runs. Bring every worker
and caller to one phase before any goes on to the next, and roll back in the opposite order:

    off      no coatcheck: tables travel as CSV text
    read     coatcheck reads, and writes as plain Celery does
    write    large tasks and results are checked in
    frames   callers pass data frames

PHASE=frames celery -A celery_frames worker
PHASE=frames python celery_frames.py
"""

import io
import os

import pandas
from celery import Celery, chord

from coatcheck import Client
from coatcheck.codecs import pandas_codec
from coatcheck.integrations.celery import install

PHASE = os.environ.get("PHASE", "frames")

app = Celery("celery_frames")
if PHASE != "off":
    install(app, Client(codecs=[pandas_codec()]), read_only=PHASE == "read")


def as_frame(table):
    return pandas.read_csv(io.StringIO(table)) if isinstance(table, str) else table


@app.task
def clean(table):
    """Answers in the form that it was asked in."""
    cleaned = as_frame(table).dropna()
    return cleaned.to_csv(index=False) if isinstance(table, str) else cleaned


@app.task
def total(tables):
    return int(pandas.concat(map(as_frame, tables))["tonnes"].sum())


if __name__ == "__main__":
    ports = [pandas.DataFrame({"port": port, "tonnes": [1, None, 2] * 10_000}) for port in ("Bergen", "Bodø", "Vardø")]
    tables = ports if PHASE == "frames" else [frame.to_csv(index=False) for frame in ports]
    result = chord([clean.s(table) for table in tables], total.s())()
    tonnes = result.get(timeout=120)
    rows = sum(len(as_frame(table)) for table in result.parent.get(timeout=120))
    print(tonnes, "tonnes in", rows, "rows")
