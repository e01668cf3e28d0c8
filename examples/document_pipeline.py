"""Split a document into pages, count each page's words, and fan the counts in to a report.

In the first run a page fails, so there is no report. The second does only what is left, and the third is all cached.

Start the service with `make run`, and then: python examples/document_pipeline.py
"""

import secrets
from collections import Counter

from pydantic import BaseModel

from coatcheck import Claim, Client, Envelope
from coatcheck.errors import UnsupportedValueError
from coatcheck.steps import StepError, StepHost

cc = Client()
host = StepHost(cc)
runs = Counter()
unreadable_pages = {2}


class Document(BaseModel):
    title: str
    text: Claim[str]


class Page(BaseModel):
    number: int
    text: Claim[str]


@host.step(consumers=["count", "archive"])  # a page is kept until both have released it
def split(document: Document):
    runs["split"] += 1
    for number, text in enumerate(document.text.get().split("\f"), start=1):
        yield Page(number=number, text=text)


@host.step
def count(page: Page) -> dict[str, int]:
    runs["count"] += 1
    if page.number in unreadable_pages:
        raise StepError("unreadable-page", f"page {page.number} is smudged")
    return dict(Counter(page.text.get().split()))


@host.step
def report(pages: list[dict[str, int]]) -> str:
    runs["report"] += 1
    words = sum(map(Counter, pages), Counter())
    return f"{len(pages)} pages, {words.total():,} words, most often {words.most_common(1)[0][0]!r}"


def run_step(name: str, command: Envelope) -> list[Envelope]:
    """An engine would send these bytes over a queue, REST or gRPC. A failure comes back as an envelope too."""
    return host.handle(command.to_json(), name).envelopes


def run_pipeline(document: Document, execution: str, version: str) -> str:
    control = {
        "pipeline": {"id": "documents"},
        "execution": {"id": execution},
        "item": {"id": document.title},
        "replay": {"policy": "prefer-cache", "pipeline_version": version},
    }
    command = cc.wrap(document, control=control)
    counts = []
    for page in run_step("split", command):
        counts += run_step("count", page)
        cc.release(page, consumer="count")
        cc.release(page, consumer="archive")  # the second consumer would do this when it is done
    try:
        gathered = cc.derive(command, counts, step_id="report")  # the fan-in is the engine's job
    except UnsupportedValueError:  # a failed result cannot pass for data
        return f"no report: {[code for each in counts if (code := each.control.outcome.code)]}"
    (summary,) = run_step("report", gathered)
    if summary.control.outcome.status != "completed":
        raise SystemExit(f"report: {cc.unwrap(summary).value()}")
    return cc.unwrap(summary).value()


if __name__ == "__main__":
    text = "\f".join(f"page {number} " + "the tide turns at the pier " * 20_000 for number in range(3))
    version = secrets.token_hex(4)  # a real pipeline's changes with its code
    for execution in ("first", "second", "third"):
        runs.clear()
        summary = run_pipeline(Document(title="tides", text=text), execution, version)
        print(f"{execution} run: {summary}; {runs.total()} steps ran")
        unreadable_pages.clear()
