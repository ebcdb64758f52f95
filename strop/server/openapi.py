"""What the OpenAPI document cannot learn from the routes' signatures: names, errors, and bodies read by hand."""

import json
import re
from functools import cache

from fastapi import FastAPI
from pydantic import BaseModel

from strop.core.feedback.delayed_outcomes import Outcome
from strop.core.feedback.items import Feedback, Run, SuiteCase
from strop.core.values import Json
from strop.server.routes.intake import MOST_IN_A_BATCH
from strop.server.routes.otlp import JSON, PROTOBUF

_SCHEMAS = "#/components/schemas/"
_LINES = "application/jsonl"
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "string", "description": "What is wrong, and the fix."}},
}
_FILE = {
    "type": "object",
    "required": ["content"],
    "properties": {"content": {"type": "string", "contentEncoding": "base64"}, "executable": {"type": "boolean"}},
}
_OF_ALL = {"503": "PostgreSQL, Temporal or the worker does not answer. Try again."}
_WITH_A_TOKEN = {
    "401": "The token is missing, wrong or revoked.",
    "403": "The token may not do this.",
    "404": "There is no such thing in this workspace.",
    "409": "The request makes no sense in the agent's present phase.",
    "422": "A parameter or the body is wrong.",
    "429": "The token is past its rate.",
}
_WITH_A_BODY = {
    "400": "The body cannot be read.",
    "408": "The body stopped arriving.",
    "413": "The body is past a limit.",
    "415": "The body's type or encoding is not taken here.",
}
_RETRY_AFTER = {"Retry-After": {"description": "The seconds to wait.", "schema": {"type": "integer"}}}
_BATCHES = {"feedback": "Feedback", "runs": "Run", "outcomes": "Outcome"}
_READ_BY_HAND: dict[str, type[BaseModel]] = {
    "Feedback": Feedback,
    "Run": Run,
    "Outcome": Outcome,
    "SuiteCase": SuiteCase,
}
_REFERENCE = re.compile(f'"{_SCHEMAS}([^"]+)"')

# Generated clients name their types after the schemas, so a name must outlast its Python class. Each is fixed by one
# place where it is used: the body or the reply of a route, or a field of a schema that is named before it.
_AGENT = "/v1/agents/{agent}"
_BODY_NAMES = {
    "post /v1/agents": "Edit",
    f"post {_AGENT}/{{action}}": "Ask",
    f"post {_AGENT}/cases": "NewCase",
    f"patch {_AGENT}/cases/{{name}}": "Change",
    f"post {_AGENT}/cycles": "Improvement",
    f"put {_AGENT}/problems/{{number}}/ignored": "Ignoring",
    f"post {_AGENT}/problems/{{number}}/merge": "Merging",
    f"post {_AGENT}/spot-checks/{{name}}": "SpotCheckChoice",
    f"post {_AGENT}/tell": "Words",
    f"post {_AGENT}/watches": "Body_start_watch_v1_agents__agent__watches_post",
    "post /v1/checks": "Folder",
    "post /v1/forget": "Erasure",
    "post /v1/reruns": "Again",
    "post /v1/sign-ins": "Wanted",
    "post /v1/tokens": "WantedToken",
}
_REPLY_NAMES = {
    "post /v1/agents": "Registered",
    f"get {_AGENT}": "Status",
    f"put {_AGENT}/archive": "Archived",
    f"post {_AGENT}/cycles": "Answer",
    f"get {_AGENT}/cycles/{{number}}/cases": "Difference",
    f"post {_AGENT}/feedback": "StoredFeedback",
    f"get {_AGENT}/histories": "HistoryPage",
    f"get {_AGENT}/problems": "Problem",
    f"get {_AGENT}/problems/{{number}}": "ProblemDetail",
    f"post {_AGENT}/problems/{{number}}/next": "NextProblem",
    f"get {_AGENT}/quality": "Quality",
    f"get {_AGENT}/routing": "Routed",
    f"get {_AGENT}/runs": "Page",
    f"post {_AGENT}/runs": "Stored",
    f"get {_AGENT}/spending": "Spent",
    f"get {_AGENT}/spot-checks": "SpotCheckOffer",
    f"post {_AGENT}/tell": "Reply",
    f"get {_AGENT}/watches": "Watched",
    f"post {_AGENT}/watches": "Started",
    "post /v1/checks": "CheckReport",
    "get /v1/checks": "CheckProgress",
    "post /v1/forget": "Erased",
    "get /v1/health": "Health",
    "get /v1/retention": "Retention",
    "post /v1/sign-ins": "Link",
    "get /v1/tokens": "Token",
    "post /v1/tokens": "Issued",
    "get /v1/workspace": "Cap",
}
_FIELD_NAMES = {
    "Difference": {"live": "ScoredAnswer"},
    "Erased": {"versions": "Quoting"},
    "Health": {"isolation": "Isolation"},
    "HistoryPage": {"histories": "Entry"},
    "Problem": {"share": "ProblemShare", "ignored": "ProblemIgnored"},
    "ProblemDetail": {
        "examples": "ProblemExample",
        "days": "ProblemDay",
        "by_version": "ProblemOnVersion",
        "attempts": "ProblemAttempt",
    },
    "Quality": {"total": "Counts", "points": "Point", "marks": "Mark"},
    "Registered": {"lost": "Lost"},
    "Routed": {"versions": "Contents"},
    "Contents": {"files": "Listed"},
    "Run": {"tool_calls": "ToolCall"},
    "ToolCall": {"error": "Raised"},
    "CheckReport": {"estimate": "Estimate"},
    "SpotCheckOffer": {"pair": "SpotCheckPair"},
    "Status": {
        "proposal": "Waiting",
        "rejected_signals": "Rejected",
        "set_aside": "SetAside",
        "rubric_proposal": "RubricProposal",
        "rollout": "Forecast",
    },
    "Forecast": {"stages": "StageEnd"},
    "RubricProposal": {"before": "JudgeRecord"},
    "JudgeRecord": {"good": "Agreement"},
    "SetAside": {"items": "SetAsideItem"},
}


def complete(app: FastAPI) -> None:
    generate = app.openapi
    app.openapi = cache(lambda: _completed(_with_fixed_names(generate())))  # type: ignore[method-assign]


def _completed(document: Json) -> Json:
    paths, schemas = document["paths"], document["components"]["schemas"]
    schemas |= {"Error": _ERROR, "File": _FILE}
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    files = {"type": "object", "description": "By relative path.", "additionalProperties": _named("File")}
    schemas["Folder"]["properties"]["files"] = schemas["Edit"]["properties"]["files"] = files
    schemas["Improvement"]["properties"]["files"] = {"anyOf": [files, {"type": "null"}]}
    _describe_intake(paths)
    for path, operations in paths.items():
        for operation in operations.values():
            _add_errors(operation, is_probe=path == "/healthz")
    return document


def _with_fixed_names(document: Json) -> Json:
    """Also adds the schemas of bodies that are read by hand, under a prefix until they have their names."""
    paths, schemas = document["paths"], document["components"]["schemas"]
    generated = {name: f"by-hand.{name}" for name in _READ_BY_HAND}  # what each fixed name is called so far
    for name, model in _READ_BY_HAND.items():
        schema = model.model_json_schema(ref_template=_SCHEMAS + "by-hand.part.{model}")
        schemas |= {f"by-hand.part.{part}": each for part, each in schema.pop("$defs", {}).items()}
        schemas[generated[name]] = schema
    for part, names in (("requestBody", _BODY_NAMES), ("responses", _REPLY_NAMES)):
        for route, name in names.items():
            method, path = route.split()
            generated[name] = _first_reference(paths[path][method][part])
    for owner, fields in _FIELD_NAMES.items():
        for field, name in fields.items():
            generated[name] = _first_reference(schemas[generated[owner]]["properties"][field])
    fixed = {old: name for name, old in generated.items()}
    renamed = {name: schemas.pop(old) | {"title": name} for old, name in fixed.items()}
    document["components"]["schemas"] = dict(sorted((schemas | renamed).items()))
    return json.loads(
        _REFERENCE.sub(lambda found: f'"{_SCHEMAS}{fixed.get(found[1], found[1])}"', json.dumps(document))
    )


def _first_reference(part: Json) -> str:
    return str(_REFERENCE.findall(json.dumps(part))[0])


def _describe_intake(paths: Json) -> None:
    for name, schema in _BATCHES.items():
        one = _named(schema)
        either = {"anyOf": [one, {"type": "array", "items": one, "maxItems": MOST_IN_A_BATCH}]}
        paths[f"/v1/agents/{{agent}}/{name}"]["post"]["requestBody"] = _body({JSON: either})
    lines = {"type": "string", "description": "One `Feedback` a line, or with `as=cases` one `SuiteCase`."}
    paths["/v1/agents/{agent}/imports"]["post"]["requestBody"] = _body({_LINES: lines})
    paths["/v1/agents/{agent}/exports"]["get"]["responses"]["200"]["content"] = {_LINES: {"schema": lines}}
    for path in ("/v1/traces", "/v1/logs"):
        forms = _body({JSON: {"type": "object"}, PROTOBUF: {"type": "string", "format": "binary"}})
        paths[path]["post"]["requestBody"] = forms
        paths[path]["post"]["responses"]["200"]["content"] = forms["content"]


def _add_errors(operation: Json, *, is_probe: bool) -> None:
    errors = {} if is_probe else dict(_OF_ALL)
    errors |= _WITH_A_TOKEN if "security" in operation else {}
    errors |= _WITH_A_BODY if "requestBody" in operation else {}
    errors |= {"422": _WITH_A_TOKEN["422"]} if "422" in operation["responses"] else {}
    for status, meaning in sorted(errors.items()):
        reply = {"description": meaning, "content": {JSON: {"schema": _named("Error")}}}
        operation["responses"][status] = reply | ({"headers": _RETRY_AFTER} if status == "429" else {})


def _body(schemas: dict[str, Json]) -> Json:
    return {"required": True, "content": {media: {"schema": schema} for media, schema in schemas.items()}}


def _named(schema: str) -> Json:
    return {"$ref": _SCHEMAS + schema}
