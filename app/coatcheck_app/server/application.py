"""All that one worker answers, outermost first."""

from starlette.types import ASGIApp

from coatcheck_app.api import downloads, holds, uploads
from coatcheck_app.api.application import create_api
from coatcheck_app.api.direct import DirectCalls
from coatcheck_app.console.application import WithConsole
from coatcheck_app.server.observing import Observed
from coatcheck_app.settings import Settings


def create_app(settings: Settings) -> ASGIApp:
    """`starting.prepare` must have run."""
    api = create_api(settings)
    return Observed(
        DirectCalls(
            WithConsole(api, api.root_path), (uploads.router, downloads.router, holds.direct_router), api.root_path
        )
    )
