"""The OpenAPI document, with the parts that FastAPI cannot see because routes handle them themselves."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from coatcheck.envelope import Envelope
from coatcheck.replies import Scope
from coatcheck_app.api.problems import PROBLEM_TYPE, Problem

_described: set[type[BaseModel]] = {Envelope, Problem}
_BYTES = {"*/*": {"schema": {"type": "string", "format": "binary"}}}


def json_of(model: type[BaseModel], media_type: str = "application/json") -> dict[str, Any]:
    _described.add(model)
    return {media_type: {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}


def taking(model: type[BaseModel] | None, required: bool = True) -> dict[str, Any]:
    """A JSON body, or any bytes."""
    return {"requestBody": {"required": required, "content": _BYTES if model is None else json_of(model)}}


def direct(scope: Scope | None, query: type[BaseModel], path: str = "", **headers: str) -> dict[str, Any]:
    """A `DirectRoute`'s scope and parameters. `headers` describes those that it reads."""
    text = {"type": "string"}
    parameters = [{"name": path, "in": "path", "required": True, "schema": text}] if path else []
    parameters += [
        {"name": name, "in": "query", "schema": schema}
        for name, schema in query.model_json_schema()["properties"].items()
    ]
    parameters += [
        {"name": name.replace("_", "-"), "in": "header", "description": about, "schema": text}
        for name, about in headers.items()
    ]
    return {"parameters": parameters, "security": [{"ApiKey": [scope]}] if scope else []}


Responses = dict[int | str, dict[str, Any]]
PROBLEMS: Responses = {"default": {"description": "A problem.", "content": json_of(Problem, PROBLEM_TYPE)}}
AN_ENVELOPE: Responses = {201: {"description": "Durable and held.", "content": json_of(Envelope)}}
THE_BYTES: Responses = {
    200: {
        "description": "The bytes. `Repr-Digest` has their hash and `Coatcheck-Expires` their expiry.",
        "content": _BYTES,
    },
    206: {"description": "The range that was asked for.", "content": _BYTES},
    304: {"description": "`If-None-Match` matched."},
}


def document(app: FastAPI) -> dict[str, Any]:
    description = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    models = sorted(_described, key=lambda model: model.__name__)
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    description["components"]["schemas"].update(schemas["$defs"])
    return description


def envelope_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Envelope.model_json_schema()}
