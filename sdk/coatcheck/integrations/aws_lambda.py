"""A Lambda handler for SQS and SNS events, from a function of one record."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from coatcheck.client.clients import Client
from coatcheck.client.transport import run_blocking
from coatcheck.envelope import Envelope
from coatcheck.errors import InvalidRequestError
from coatcheck.integrations.aws_bodies import BodyReader
from coatcheck.integrations.aws_sending import WithheldError
from coatcheck.integrations.carrying import DEFAULT_TTL, Carrier, log
from coatcheck.units import Duration
from coatcheck.values.resolving import DEFAULT_MAX_SIZE

Record = dict[str, Any]
Handler = Callable[[dict[str, Any], Any], Any]


def each_record(
    client: Client,
    *,
    partial_batch: bool = False,
    release_as: str | None = None,
    ttl: Duration = DEFAULT_TTL,
    s3: Any = None,
    buckets: Collection[str] = (),
    max_size: int = DEFAULT_MAX_SIZE,
) -> Callable[[Handler], Handler]:
    """Call `function(record, context)` for each resolved record, and raise the first failure at the end.

    `partial_batch` returns the failures instead. Set it only with `ReportBatchItemFailures` on the event
    source mapping: without that, Lambda ignores the list and deletes the failed messages.
    With `release_as`, that consumer's holds end on the records that Lambda will not deliver again.
    """
    reader = BodyReader(Carrier(client, Client, max_size), release_as, ttl, s3, buckets)

    def decorate(function: Handler) -> Handler:
        @wraps(function)
        def handler(event: dict[str, Any], context: Any = None) -> Any:
            if "Records" not in event:
                raise InvalidRequestError("this is not an SQS or SNS event: it has no Records")
            failures: list[tuple[Record, Exception]] = []
            finished: list[Envelope] = []
            for record in event["Records"]:
                try:
                    if (group := _fifo_group(record)) and any(_fifo_group(failed) == group for failed, _ in failures):
                        raise WithheldError
                    envelope = (resolved := _resolved(reader, record)).get("envelope")
                    _require_finished(function(resolved, context))
                    finished += [envelope] if envelope else []
                except Exception as error:
                    log.exception("record %s failed", record.get("messageId"))
                    failures.append((record, error))
            # SNS has no partial response.
            if failures and not (partial_batch and all("messageId" in record for record, _ in failures)):
                raise failures[0][1]
            run_blocking(reader.release(finished))
            return {"batchItemFailures": [{"itemIdentifier": record["messageId"]} for record, _ in failures]}

        return handler

    return decorate


def _require_finished(result: Any) -> None:
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the handler is async or a generator, so it has not run: call it from a plain function")


def _resolved(reader: BodyReader, record: Record) -> Record:
    body, claim, notification = run_blocking(
        reader.read(record["Sns"]["Message"] if "Sns" in record else record["body"])
    )
    changes: Record = {"Sns": {**record["Sns"], "Message": body}} if "Sns" in record else {"body": body}
    changes |= {"notification": notification} if notification else {}
    return record | changes | ({"envelope": claim} if isinstance(claim, Envelope) else {})


def _fifo_group(record: Record) -> str | None:
    ordered = record.get("eventSourceARN", "").endswith(".fifo")
    return record["attributes"]["MessageGroupId"] if ordered else None
