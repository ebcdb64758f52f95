"""Reading an OTLP request, in its JSON form, down to the little that Strop keeps of it."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress

from pydantic import BaseModel

from strop.core.values import Json, as_text, digest, storable
from strop.errors import InputError

EVALUATION = "gen_ai.evaluation.result"
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError)
_KEPT = ("gen_ai.", "strop.", "service.name", "user.id", "session.id", "error.type")
_PARENT_IS_REMOTE = 0x200


class Piece(BaseModel):
    """A span or an evaluation. Of a span that is not about GenAI, only its place in the trace is kept."""

    trace: str
    id: str
    parent: str = ""  # an evaluation's is the span that it is about
    evaluation: bool = False
    entry: bool = False  # its parent is in another service, which may never report to Strop
    name: str = ""
    start: int = 0
    end: int = 0
    error: str | None = None
    attributes: dict[str, Json] = {}

    @property
    def operation(self) -> Json:
        return self.attributes.get("gen_ai.operation.name")

    @property
    def response(self) -> str | None:
        named = self.attributes.get("gen_ai.response.id")
        return digest(named) if named else None


def pieces(request: Json, signal: str) -> list[Piece]:
    """`signal` is "traces" or "logs"."""
    outer, inner, rows, read = {
        "traces": ("resourceSpans", "scopeSpans", "spans", _span),
        "logs": ("resourceLogs", "scopeLogs", "logRecords", _log),
    }[signal]
    found: list[Piece] = []
    try:
        if request and outer not in request:
            raise ValueError(f"it has no `{outer}`")
        for resource in request.get(outer) or ():
            shared = _attributes(resource.get("resource") or {})
            for scope in resource.get(inner) or ():
                for row in scope.get(rows) or ():
                    found += read(row, shared)
    except _MALFORMED as error:
        raise InputError(f"This is not an OTLP request of {signal}: {error}.") from None
    return found


def _span(span: Json, shared: dict[str, Json]) -> Iterator[Piece]:
    own = _attributes(span)
    trace, name, span_id = _id(span, "traceId", 32), storable(span.get("name") or ""), _id(span, "spanId", 16)
    if not (trace and span_id):
        raise ValueError("a span needs a `traceId` and a `spanId`")
    entry = bool(int(span.get("flags") or 0) & _PARENT_IS_REMOTE)
    piece = Piece(trace=trace, id=span_id, parent=_id(span, "parentSpanId", 16), entry=entry)
    if name.partition(" ")[0] == "invoke_agent":
        own.setdefault("gen_ai.operation.name", "invoke_agent")
    if "gen_ai.operation.name" in own:
        piece.name, piece.attributes = name, shared | own
        piece.start, piece.end = (int(span.get(f"{edge}TimeUnixNano") or 0) for edge in ("start", "end"))
        status = span.get("status") or {}
        if status.get("code") in (2, "STATUS_CODE_ERROR") or own.get("error.type"):
            piece.error = as_text(storable(status.get("message") or own.get("error.type") or "error"))
    yield piece
    for event in span.get("events") or ():
        if event.get("name") == EVALUATION:
            yield _evaluation(trace, span_id, event, shared)


def _log(record: Json, shared: dict[str, Json]) -> Iterator[Piece]:
    older = [_value(pair.get("value")) for pair in record.get("attributes") or () if pair["key"] == "event.name"]
    if EVALUATION in (record.get("eventName"), *older):
        yield _evaluation(_id(record, "traceId", 32), _id(record, "spanId", 16), record, shared)


def _evaluation(trace: str, span: str, event: Json, shared: dict[str, Json]) -> Piece:
    """An event has no id of its own, so it is named by all that a retry repeats."""
    own, at = _attributes(event), int(event.get("timeUnixNano") or 0) or int(event.get("observedTimeUnixNano") or 0)
    return Piece(trace=trace, id=digest(trace, span, at, own), parent=span, evaluation=True, attributes=shared | own)


def _id(row: Json, field: str, length: int) -> str:
    text: str = (row.get(field) or "").lower()
    if text and not re.fullmatch(f"[0-9a-f]{{{length}}}", text):
        raise ValueError(f"`{field}` should be {length} hexadecimal digits")
    return text if text.strip("0") else ""


def _attributes(row: Json) -> dict[str, Json]:
    pairs = [pair for pair in row.get("attributes") or () if pair["key"].startswith(_KEPT)]
    kept: dict[str, Json] = storable({pair["key"]: _value(pair.get("value")) for pair in pairs})
    return kept


def _value(value: Json) -> Json:
    for kind, held in (value or {}).items():
        match kind:
            case "stringValue" | "boolValue" | "bytesValue":
                return held
            case "intValue":
                return int(held)
            case "doubleValue":
                return float(held) if math.isfinite(float(held)) else str(held)
            case "arrayValue":
                return [_value(item) for item in held.get("values") or ()]
            case "kvlistValue":
                return {pair["key"]: _value(pair.get("value")) for pair in held.get("values") or ()}
    return None


def structured(value: Json) -> Json:
    """Where spans cannot hold structures, senders put them in a string as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return storable(json.loads(value))
    return value
