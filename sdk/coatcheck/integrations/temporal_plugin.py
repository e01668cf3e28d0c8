"""A Temporal plugin that installs the driver, and tells it which workflows and schedules share a payload.

Temporal names one workflow for each payload that is stored. Yet a child's input and result, and a signal, are in
two histories, and a schedule outlives the runs that it starts.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from temporalio import client, workflow
from temporalio.api.enums.v1 import CommandType
from temporalio.common import SearchAttributeKey
from temporalio.converter import DataConverter, ExternalStorage
from temporalio.plugin import SimplePlugin
from temporalio.worker import ReplayerConfig, WorkerConfig, WorkflowInstance, WorkflowInstanceDetails, WorkflowRunner

from coatcheck.errors import CoatcheckError, ConfigurationError
from coatcheck.integrations.carrying import log
from coatcheck.integrations.temporal import Driver, WorkflowContext, schedule_hold

_SCHEDULED_BY = SearchAttributeKey.for_keyword("TemporalScheduledById")
_CLOSING_COMMANDS = {
    CommandType.COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION: "result",
    CommandType.COMMAND_TYPE_FAIL_WORKFLOW_EXECUTION: "failure",
}


class Plugin(SimplePlugin):
    """Give it to a client, whose workers get it too, or to a replayer."""

    def __init__(self, driver: Driver, *, read_only: bool = False) -> None:
        """With `read_only`, it reads claims and makes none: the first phase of a rolling deploy."""
        super().__init__("coatcheck")
        self._driver, self._read_only = driver, read_only
        driver._has_plugin = True

    def configure_client(self, config: client.ClientConfig) -> client.ClientConfig:
        config = super().configure_client(config)
        config["data_converter"] = self._with_driver(config["data_converter"], self._read_only)
        config["interceptors"] = [*config["interceptors"], _Schedules(self._driver, config["namespace"])]
        return config

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        config = super().configure_worker(config)
        storage = config["client"].data_converter.external_storage
        if storage is None or self._driver not in storage.drivers:
            raise ConfigurationError("a worker has its client's converter: give the plugin to Client.connect instead")
        config["workflow_runner"] = _naming_holds(config["workflow_runner"], self._driver)
        config["unsandboxed_workflow_runner"] = _naming_holds(config["unsandboxed_workflow_runner"], self._driver)
        return config

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        # A replay would store all that the workflow sent once more, under a namespace that nobody releases.
        config = super().configure_replayer(config)
        config["data_converter"] = self._with_driver(config["data_converter"], read_only=True)
        return config

    def _with_driver(self, converter: DataConverter, read_only: bool) -> DataConverter:
        storage = converter.external_storage or ExternalStorage(drivers=[self._driver])
        if self._driver not in storage.drivers:
            raise ConfigurationError("the converter has an ExternalStorage of its own: add the plugin's driver to it")
        if read_only:
            storage = replace(storage, driver_selector=lambda *_: None)
        return replace(converter, external_storage=storage)


def _naming_holds(runner: WorkflowRunner, driver: Driver) -> WorkflowRunner:
    """A copy whose class is a subclass, since other plugins configure a runner only if it is of the sandbox's type."""

    class Runner(type(runner)):  # type: ignore[misc]
        def create_instance(self, det: WorkflowInstanceDetails) -> Any:
            return _Instance(super().create_instance(det), det.info, driver)

    object.__setattr__(runner := copy.copy(runner), "__class__", Runner)
    return runner


class _Instance:
    """A running workflow, whose stores name the hold of every history that will have the payload."""

    def __init__(self, instance: WorkflowInstance, info: workflow.Info, driver: Driver) -> None:
        self._instance, self._info, self._driver = instance, info, driver
        self._schedule_id = info.typed_search_attributes.get(_SCHEDULED_BY)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)

    def get_external_store_context(self, command_info: Any) -> WorkflowContext:
        driver, info = self._driver, self._info
        holds, last_run_hold = [driver.hold_prefix(info.namespace, info.workflow_id)], None
        if outcome := command_info and _CLOSING_COMMANDS.get(command_info.command_type):
            if info.parent:
                holds.append(driver.hold_prefix(info.parent.namespace, info.parent.workflow_id))
            if self._schedule_id:
                last_run_hold = f"{driver.schedule_prefix(info.namespace, self._schedule_id)}/current/{outcome}"
        context = self._instance.get_external_store_context(command_info)
        return WorkflowContext(context.target, context.namespace, tuple(holds), last_run_hold)


class _Schedules(client.Interceptor):
    def __init__(self, driver: Driver, namespace: str) -> None:
        self._driver, self._namespace = driver, namespace

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _ScheduleCalls(next, self._driver, self._namespace)


class _ScheduleCalls(client.OutboundInterceptor):
    """Holds a schedule's payloads for as long as it exists."""

    def __init__(self, next: client.OutboundInterceptor, driver: Driver, namespace: str) -> None:
        super().__init__(next)
        self._driver, self._namespace = driver, namespace

    async def create_schedule(self, input: client.CreateScheduleInput) -> client.ScheduleHandle:
        with self._storing_for(input.id):
            return await super().create_schedule(input)

    async def update_schedule(self, input: client.UpdateScheduleInput) -> None:
        with self._storing_for(input.id):
            await super().update_schedule(input)

    async def delete_schedule(self, input: client.DeleteScheduleInput) -> None:
        await super().delete_schedule(input)
        prefix = self._driver.schedule_prefix(self._namespace, input.id)
        try:
            await self._driver._retire(f"{prefix}/current", past=f"{prefix}/past")
        except CoatcheckError as error:
            log.warning("the schedule is deleted, but its holds under %s stay until released: %s", prefix, error)

    @contextmanager
    def _storing_for(self, schedule_id: str) -> Iterator[None]:
        token = schedule_hold.set(f"{self._driver.schedule_prefix(self._namespace, schedule_id)}/current/input")
        try:
            yield
        finally:
            schedule_hold.reset(token)
