"""Workflows with large inputs and results."""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError, ChildWorkflowError


@activity.defn
async def shout(text: str) -> str:
    return text.upper()


@workflow.defn
class Append:
    @workflow.run
    async def run(self, text: str) -> str:
        return text + workflow.info().workflow_id


@workflow.defn
class Report:
    """Runs an activity and a child, takes a signal, and continues as new with all three results."""

    note = None

    @workflow.run
    async def run(self, text: str, last: bool) -> list[str]:
        if not last:
            workflow.continue_as_new(args=["|".join(await self.parts(text)), True])
        return [f"{part[:4]} {len(part)}" for part in text.split("|")]

    async def parts(self, text):
        parts = await asyncio.gather(
            workflow.execute_activity(shout, text, start_to_close_timeout=timedelta(minutes=1)),
            workflow.execute_child_workflow(Append.run, text, id="page", task_timeout=workflow.info().task_timeout),
        )
        await workflow.wait_condition(lambda: self.note)
        return [*parts, self.note]

    @workflow.signal
    def add_note(self, note: str):
        self.note = note


@workflow.defn(sandboxed=False)
class Child:
    """Signals its parent, and then ends as it is told to."""

    @workflow.run
    async def run(self, text: str, ending: str) -> str:
        if ending == "continue":
            workflow.continue_as_new(args=[text + " again", "return"])
        await workflow.get_external_workflow_handle(workflow.info().parent.workflow_id).signal("note", text + " note")
        if ending == "fail":
            raise ApplicationError("failed", text + " details")
        return text + " result"


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, text: str, ending: str) -> str:
        child_id = workflow.info().workflow_id + "-child"
        try:
            result = await workflow.execute_child_workflow(Child.run, args=[text + " input", ending], id=child_id)
        except ChildWorkflowError as error:
            (result,) = error.cause.details
        return result.split()[-1]

    @workflow.signal
    def note(self, _: str):
        pass


WORKFLOWS = [Append, Report, Child, Parent]
