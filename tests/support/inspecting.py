"""What a service with one store on local disk has, behind its API."""

import mmap
import time
from datetime import timedelta
from functools import partial

from coatcheck import GoneError, UnknownPayloadError
from coatcheck_app.catalog import payloads
from coatcheck_app.sandbox import pass_time
from coatcheck_app.service import sweeping, times
from coatcheck_app.service.core import Service
from coatcheck_app.settings import Settings

MINUTE, HOUR, DAY = 60, 3600, 86_400
GRACE = 15 * MINUTE


def wait_until(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def fate(cc, envelope):
    try:
        cc.get(envelope)
    except GoneError as error:
        return error.reason
    except UnknownPayloadError:
        return "unknown"
    return "held"


def blob_file(service, envelope):
    with service.catalog() as database:
        payload = database.read(partial(payloads.find, tenant=envelope.tenant, digest=envelope.payload.digest))
    return service.data_dir / "blobs" / payload.blob.blob_key[-2:] / payload.blob.blob_key


def flip_byte(path, offset):
    """In place, so that a read under way never finds the file cut short."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        content[offset] ^= 1


def sweep(service):
    """Quicker than the command."""
    with _beside(service) as beside:
        return sweeping.sweep(beside)


def run_for(service, seconds):
    """As if the service had run and swept for this long."""
    with _beside(service) as beside:
        pass_time(beside, seconds)


def _beside(service):
    return Service(Settings(data_dir=service.data_dir, database_url=service.env.get("COATCHECK_DATABASE_URL")))


def minutes_until(service, instant):
    """By the catalog's clock, to the nearest minute."""
    with service.catalog() as database:
        now = times.instant(database.read(lambda session: session.now))
    return round((instant - now) / timedelta(minutes=1))
