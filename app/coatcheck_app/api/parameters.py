"""Query parameters. One that is unknown is refused: a mistyped `ttl` would cost a payload its life."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Annotated, Any, Self, get_origin, get_type_hints
from urllib.parse import parse_qsl, unquote_to_bytes

from fastapi import Path, Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from coatcheck.control import NO_CONTROL, Control
from coatcheck.errors import InvalidRequestError
from coatcheck.holding import Holding
from coatcheck.names import check_digest, check_hold_name
from coatcheck.payloads import Encoding
from coatcheck.strict import explain
from coatcheck_app.service.access import Caller
from coatcheck_app.service.paging import Pager

DigestInPath = Annotated[str, Path(description="`sha256:` and 64 hex digits."), AfterValidator(check_digest)]
_TTL = "Seconds, `90s`, `15m`, `12h`, `30d` or ISO 8601. Named holds also take `never`."


class NoParameters(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def of(cls, request: Request) -> Self:
        query = request.scope["query_string"]
        return cls._remembered(query) if len(query) < 256 else cls._parse(query)

    @classmethod
    @lru_cache(maxsize=1024)
    def _remembered(cls, query: bytes) -> Self:
        return cls._parse(query)

    @classmethod
    def _parse(cls, query: bytes) -> Self:
        given: dict[str, Any] = {}
        for name, value in _pairs_in(query):
            if name in cls.model_fields and get_origin(cls.model_fields[name].annotation) is list:
                given.setdefault(name, []).append(value)
            elif given.setdefault(name, value) != value:
                raise InvalidRequestError(f"the parameter {name!r:.80} is given twice")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InvalidRequestError(explain(error, "query")) from None


class InTenant(NoParameters):
    tenant: str | None = Field(None, description="Needed if the key has no tenant of its own, nor the envelope.")


class _Continuing(NoParameters):
    cursor: str | None = Field(None, max_length=2000, pattern=r"^[\w-]+$")


class InPages(_Continuing):
    limit: int | None = Field(
        None, ge=1, le=1000, description="Do at most this many, and give a `cursor` for the rest. By default, do all."
    )

    def pager(self, caller: Caller) -> Pager:
        return Pager(self.limit, self.cursor, caller.now)


class Paging(_Continuing):
    limit: int = Field(100, ge=1, le=1000)


class PagingInTenant(InTenant, Paging):
    pass


class Lasting(InTenant):
    ttl: str | None = Field(None, description=_TTL)
    locked: bool = Field(False, description="The named holds cannot be released. Needs the admin scope.")


class Holds(Lasting):
    hold: list[str] = Field([], description="Named holds to place, instead of the TTL hold.")
    message_hold: str | None = Field(
        None, description="The holds right under this name are consumers', so by default they end."
    )


class CheckIn(Holds):
    consumer: list[str] = Field([], description="Places `<payload.hold>/<consumer>` for each.")
    encoding: Encoding | None = Field(None, description="By default, what the content type implies.")
    schema_hint: str | None = None


class Resolving(InTenant):
    field: str = Field("", description="A JSON Pointer to one field of the value.")


class Releasing(InTenant):
    hold: list[str] = Field([], description="Named holds to release.")
    consumer: str | None = Field(None, description="Releases `<payload.hold>/<consumer>`.")


class MatchingHolds(InTenant):
    name: str | None = None
    prefix: str | None = Field(None, description="Whole leading segments of hold names.")
    consumer: str | None = Field(None, description="Only this consumer's holds.")


class ChangingHolds(MatchingHolds, InPages):
    pass


class Renewing(ChangingHolds):
    ttl: str = Field(description=_TTL)


class Undeleting(InTenant, InPages):
    digest: Annotated[str, AfterValidator(check_digest)] | None = None
    prefix: str | None = Field(None, description="Whole leading segments of hold names.")
    since: str | None = Field(None, description="How long ago, or a time with its zone, such as `2027-01-05T10:00Z`.")
    ttl: str | None = Field(None, description="Keep them at least this long. By default `default_ttl`.")


class ListingHolds(MatchingHolds, Paging):
    pass


class Signing(InTenant):
    ttl: str = Field("15m", description="At most 7 days.")
    relative: bool = Field(False, description="If the service has no public URL, give only the path.")


def check_target(request: Request) -> None:
    """Refuse what FastAPI lets by: it takes the last of two values, and mends names that it cannot decode."""
    try:
        unquote_to_bytes(request.scope["raw_path"]).decode()
    except UnicodeError:
        raise InvalidRequestError("the path is not UTF-8") from None
    _query_of(request.scope["endpoint"]).of(request)


@cache
def _query_of(endpoint: Callable[..., Any]) -> type[NoParameters]:
    model: type[NoParameters] = get_type_hints(endpoint).get("query", NoParameters)
    return model


def _pairs_in(query: bytes) -> list[tuple[str, str]]:
    try:
        return parse_qsl(query.decode(), keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise InvalidRequestError("the query is not UTF-8") from None


def holding_for(
    caller: Caller, asked: Lasting, names: list[str], consumers: list[str] | None = None, control: Control = NO_CONTROL
) -> Holding:
    if asked.locked:
        caller.require("admin")
    holding = Holding.of(control, asked.ttl, names or None, consumers or None, asked.locked)
    if isinstance(asked, Holds) and asked.message_hold is not None and not consumers:
        return replace(holding, message_hold=check_hold_name(asked.message_hold))
    return holding
