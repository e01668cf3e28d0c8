"""The driver and its plugin, on Temporal's own server."""

import ast
import asyncio
import secrets
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client, Schedule, ScheduleActionStartWorkflow, ScheduleSpec, ScheduleUpdate
from temporalio.converter import DataConverter, ExternalStorage
from temporalio.plugin import SimplePlugin
from temporalio.worker import Replayer, Worker

from coatcheck import AsyncClient
from coatcheck.errors import ConfigurationError
from coatcheck.integrations.temporal import Driver
from coatcheck.integrations.temporal_plugin import Plugin
from tests.integrations.temporal_sample import WORKFLOWS, Append, Parent, Report, shout
from tests.sdk.faulty_proxy import FaultyProxy
from tests.support.inspecting import DAY, HOUR
from tests.support.pages import blocks
from tests.support.server_fixtures import server_or_skip
from tests.support.temporal import Temporal

LARGE = "tide " * 60_000  # over the threshold, and under Temporal's own limit
HUGE = "tide " * 500_000


class SlowProxy(FaultyProxy):
    def finish_request(self, *connection):
        class Handler(self.RequestHandlerClass):
            def parse_request(self):
                time.sleep(3)
                return super().parse_request()

        Handler(*connection, self)


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    with server_or_skip(Temporal, tmp_path_factory.mktemp("temporal")) as server:
        yield server


class Rig:
    """Clients and workers for one test, with a tenant and a task queue of their own."""

    def __init__(self, temporal, service, tenant):
        self.address, self.service, self.queue, self.stack = temporal.address, service, tenant, AsyncExitStack()
        self._tenant = tenant

    def driver(self, retention="90d", url=None, key=None):
        cc = AsyncClient(url or self.service.url, key=key or self.service.key, tenant=self._tenant)
        self.stack.push_async_callback(cc.close)
        return Driver(cc, retention=retention)

    async def connect(self, *plugins, **options):
        return await Client.connect(self.address, plugins=plugins, **options)

    def worker(self, client, **options):
        return Worker(client, task_queue=self.queue, workflows=WORKFLOWS, activities=[shout], **options)

    async def serve(self, *plugins, **options):
        await self.stack.enter_async_context(self.worker(client := await self.connect(*plugins, **options)))
        return client

    def start(self, client, workflow, *args, **options):
        options = {"id": secrets.token_hex(6), "task_queue": self.queue, **options}
        return client.start_workflow(workflow.run, args=args, **options)

    def schedule(self, text, **options):
        action = ScheduleActionStartWorkflow(Append.run, text, id=self.queue, task_queue=self.queue, **options)
        return Schedule(action, ScheduleSpec())


@pytest.fixture
def rig(temporal, shared_service, tenant):
    with asyncio.Runner() as runner:
        rig = Rig(temporal, shared_service, tenant)
        rig.run = lambda test: runner.run(test())
        yield rig
        runner.run(rig.stack.aclose())


def bare(driver):
    return {"data_converter": DataConverter(external_storage=ExternalStorage(drivers=[driver]))}


async def triggered(client, schedule):
    """The schedule's next run, once it has ended."""
    before = (await schedule.describe()).info.num_actions
    await schedule.trigger()
    while (info := (await schedule.describe()).info).num_actions == before:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    action = info.recent_actions[-1].action
    await (run := client.get_workflow_handle(action.workflow_id, run_id=action.first_execution_run_id)).result()
    return run


async def replay(history, driver):
    await Replayer(workflows=WORKFLOWS, plugins=[Plugin(driver)]).replay_workflow(history)


async def stored_in(client, handle):
    """Every stored payload in the history, read back. A replay passes over those that the workflow itself sent."""

    def payloads(message):
        if message.DESCRIPTOR.name == "Payload":
            yield from [message] * bool(message.external_payloads)
        for field, value in message.ListFields():
            if field.message_type and not field.message_type.GetOptions().map_entry:
                for each in value if field.is_repeated else [value]:
                    yield from payloads(each)

    events = (await handle.fetch_history()).events
    return await client.data_converter.decode([payload for event in events for payload in payloads(event)])


def test_a_whole_workflow_and_a_schedule_run_and_replay_with_the_store_slowed_by_3_seconds(rig):
    slow = {"task_timeout": timedelta(seconds=60)}

    async def report(client, driver):
        handle = await rig.start(client, Report, HUGE, False, **slow)
        await handle.signal(Report.add_note, "note" + HUGE)
        assert await handle.result() == ["TIDE 2500000", "tide 2500004", "note 2500004"]
        runs = [client.get_workflow_handle(handle.id, run_id=run) for run in (handle.first_execution_run_id, None)]
        histories = [await each.fetch_history() for each in (*runs, client.get_workflow_handle("page"))]
        events = [event for history in histories for event in history.events]
        assert sum(event.ByteSize() for event in events) < 50_000
        assert EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED not in {event.event_type for event in events}
        await asyncio.gather(*(replay(history, driver) for history in histories))

    async def scheduled(client, driver):
        run = await triggered(client, await client.create_schedule(rig.queue, rig.schedule(HUGE, **slow)))
        assert await run.result() == HUGE + run.id
        await replay(await run.fetch_history(), driver)

    @rig.run
    async def _():
        driver = rig.driver(url=rig.stack.enter_context(SlowProxy(rig.service.port)).url)
        client = await rig.serve(Plugin(driver))
        await asyncio.gather(report(client, driver), scheduled(client, driver))


def test_a_schedule_keeps_its_input_and_last_result_until_it_is_deleted(rig, cc):
    @rig.run
    async def _():
        client = await rig.serve(Plugin(driver := rig.driver("90d")))
        schedule = await client.create_schedule(rig.queue, rig.schedule(LARGE))
        for _ in range(2):
            rig.service.advance(365 * DAY)
            run = await triggered(client, schedule)
            assert await run.result() == LARGE + run.id
            await driver.release("default", run.id)  # the next run starts with this one's result
        await schedule.update(lambda _: ScheduleUpdate(rig.schedule("new " + LARGE)))
        rig.service.advance(365 * DAY)
        run = await triggered(client, schedule)
        assert await run.result() == "new " + LARGE + run.id

        await schedule.delete()
        rig.service.advance(89 * DAY)
        assert len(await stored_in(client, run)) == 3
        rig.service.advance(91 * DAY)  # that read renewed the input
        assert cc.list_holds().items == []


def test_without_the_plugin_each_run_of_a_schedule_renews_its_input(rig):
    @rig.run
    async def _():
        client = await rig.serve(**bare(rig.driver("90d")))
        schedule = await client.create_schedule(rig.queue, rig.schedule(LARGE))
        for _ in range(2):
            rig.service.advance(60 * DAY)
            run = await triggered(client, schedule)
        assert await run.result() == LARGE + run.id


@pytest.mark.parametrize("released", ["parent", "child"])
@pytest.mark.parametrize("ending", ["return", "fail", "continue"])
def test_releasing_one_workflow_breaks_no_others_history(rig, cc, released, ending):
    @rig.run
    async def _():
        client = await rig.serve(Plugin(driver := rig.driver("never")))
        parent = await rig.start(client, Parent, LARGE, ending)
        assert await parent.result() == ("details" if ending == "fail" else "result")
        child = client.get_workflow_handle(parent.id + "-child")
        first, second = (parent, child) if released == "parent" else (child, parent)

        await driver.release("default", first.id)
        rig.service.advance(HOUR)
        assert len(await stored_in(client, second)) == (4 if second is parent else 3)
        await replay(await second.fetch_history(), driver)

        await driver.release("default", second.id)
        rig.service.advance(HOUR)
        assert cc.list_holds().items == []


def test_without_the_plugin_a_childs_result_outlasts_its_parents_release(rig):
    @rig.run
    async def _():
        client = await rig.serve(**bare(driver := rig.driver("never")))
        await (parent := await rig.start(client, Parent, LARGE, "return")).result()
        await driver.release("default", parent.id)
        rig.service.advance(HOUR)
        assert await client.get_workflow_handle(parent.id + "-child").result() == LARGE + " input result"


def test_a_rolling_deploy_and_a_rollback_with_old_and_new_side_by_side(rig, cc):
    @rig.run
    async def _():
        old, reading = await rig.connect(), await rig.connect(Plugin(rig.driver(), read_only=True))
        storing = await rig.connect(Plugin(rig.driver()))

        async def run_on(worker, caller):
            async with rig.worker(worker):
                handle = await rig.start(caller, Append, LARGE)
                assert await handle.result() == LARGE + handle.id

        await run_on(old, reading)
        await run_on(reading, old)
        assert cc.usage().payloads == 0
        await run_on(reading, storing)
        await run_on(storing, reading)
        assert cc.usage().payloads == 2

        # Out of order: an old worker fails the task, and the workflow waits for one that can read it.
        handle = await rig.start(storing, Append, LARGE, task_timeout=timedelta(seconds=2))
        async with rig.worker(old):
            async for event in handle.fetch_history_events(wait_new_event=True):
                if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED:
                    break
        assert "TMPRL1105" in event.workflow_task_failed_event_attributes.failure.message
        async with rig.worker(reading):
            assert await old.get_workflow_handle(handle.id).result() == LARGE + handle.id


def test_a_key_that_only_reads_can_replay(rig, cc, tenant):
    @rig.run
    async def _():
        handle = await rig.start(await rig.serve(Plugin(rig.driver())), Append, LARGE)
        await handle.result()
        await replay(await handle.fetch_history(), rig.driver(key=cc.create_key(tenants=[tenant], scopes=["read"]).key))


def test_the_plugin_keeps_the_users_own_storage_and_lets_later_plugins_configure_the_sandbox(rig, cc):
    def pass_through(runner):
        return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("tests"))

    @rig.run
    async def _():
        storage = ExternalStorage(drivers=[driver := rig.driver()], payload_size_threshold=1000)
        plugins = Plugin(driver), SimplePlugin("later", workflow_runner=pass_through)
        client = await rig.serve(*plugins, data_converter=DataConverter(external_storage=storage))
        await (parent := await rig.start(client, Parent, "x" * 1000, "return")).result()
        assert len(cc.list_holds(prefix=driver.hold_prefix("default", parent.id)).items) == 4


def test_a_plugin_that_would_store_nothing_is_refused(rig):
    @rig.run
    async def _():
        with pytest.raises(ConfigurationError, match=r"give the plugin to Client\.connect"):
            rig.worker(await rig.connect(), plugins=[Plugin(rig.driver())])
        with pytest.raises(ConfigurationError, match="add the plugin's driver"):
            await rig.connect(Plugin(rig.driver()), **bare(rig.driver()))


def test_the_page_runs(rig, cc, service_env, monkeypatch):
    for name in ("COATCHECK_URL", "COATCHECK_KEY"):
        monkeypatch.setenv(name, service_env[name])
    names = {"address": rig.address}

    async def follow(snippet):
        await eval(compile(snippet, "snippet", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)

    @rig.run
    async def _():
        set_up, releases, read_only = blocks("docs/integrations/temporal.md", "py")
        await follow(set_up)
        async with names["cc"]:
            async with rig.worker(names["client"]):
                await (await rig.start(names["client"], Append, HUGE, id="order-7")).result()
            await follow(releases)
            await follow(read_only)
            async with rig.worker(names["client"]):
                await (await rig.start(names["client"], Append, LARGE)).result()
        assert [hold.released_at is not None for hold in cc.list_holds().items] == [True, True]


def test_the_example_runs(run_example, temporal):
    assert run_example("temporal_converter.py", temporal.address) == "received 5000000 characters\nreleased 2\n"
