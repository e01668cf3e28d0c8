"""A workflow with a 5 MB argument, through the Temporal server at ADDRESS: python temporal_converter.py [ADDRESS]

`temporal server start-dev` starts a server at the default address.
"""

import asyncio
import sys

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from coatcheck import AsyncClient
    from coatcheck.integrations.temporal import Driver
    from coatcheck.integrations.temporal_plugin import Plugin


@workflow.defn
class Shout:
    @workflow.run
    async def run(self, text: str) -> str:
        return text.upper()


async def main(address="localhost:7233"):
    async with AsyncClient() as cc:
        driver = Driver(cc, retention="90d")
        client = await Client.connect(address, plugins=[Plugin(driver)])

        async with Worker(client, task_queue="shouts", workflows=[Shout]):
            result = await client.execute_workflow(Shout.run, "tide " * 1_000_000, id="shout-1", task_queue="shouts")
        print(f"received {len(result)} characters")

        # Only once the workflow's history will never be read again.
        print(f"released {(await driver.release('default', 'shout-1')).released}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
