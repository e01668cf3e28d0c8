"""Installs Temporal's server from conda-forge into the folder given. It is built only for x86_64."""

import asyncio
import os
import sys

from rattler import Gateway, install


async def main(prefix):
    (builds,) = await Gateway().query(["conda-forge"], ["linux-64"], ["temporalio-cli==1.7.0"], recursive=False)
    await install(builds[:1], prefix, show_progress=False)


asyncio.run(main(sys.argv[1]))
os._exit(0)  # rattler's threads sometimes abort an interpreter that is shutting down
