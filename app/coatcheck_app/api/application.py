"""The HTTP API of one worker."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from urllib.parse import urlsplit

from fastapi import FastAPI

from coatcheck import __version__
from coatcheck_app.api import (
    documenting,
    downloads,
    holds,
    keys,
    monitoring,
    payloads,
    problems,
    records,
    statistics,
    uploads,
    wrapping,
)
from coatcheck_app.api.context import Worker
from coatcheck_app.api.threads import Threads
from coatcheck_app.service import upkeep
from coatcheck_app.service.core import Service
from coatcheck_app.settings import Settings

_THREADS = 64
# Under the SDK's timeout, so that a frozen catalog is a 503. Commands have none: they scan whole tables.
_CATALOG_PATIENCE = 30


def create_api(settings: Settings) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Worker]]:
        with (
            Service(settings, _CATALOG_PATIENCE) as service,
            upkeep.keeping_leases(service),
            upkeep.sweeping_regularly(service),
            Threads(_THREADS) as threads,
            Threads(_THREADS, niceness=10) as bulk_threads,
        ):
            yield {"worker": Worker(service, threads, bulk_threads)}

    app = FastAPI(
        title="coatcheck",
        summary="Check a large payload in, and pass a small envelope on.",
        version=__version__,
        lifespan=lifespan,
        # With this, a proxy may strip the public URL's path or leave it on.
        root_path=urlsplit(settings.public_url or "").path,
        responses=documenting.PROBLEMS,
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        # FastAPI's own would export the paths of signed URLs.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        docs_url=None,
        redoc_url=None,
    )
    for routes in (uploads, downloads, wrapping, holds, records, payloads, keys, statistics, monitoring):
        app.include_router(routes.router)
    app.include_router(holds.direct_router)
    problems.install(app)
    app.openapi = cache(partial(documenting.document, app))  # type: ignore[method-assign]
    return app
