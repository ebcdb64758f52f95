"""Reading histories, and the values inside their events."""

import gzip
import io
import json
import zlib
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseError
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowHistory

from strop.core.values import Json, clip
from strop.errors import InputError, TooLargeError

MOST_BYTES = 256 * 2**20  # Temporal ends a workflow at 50 MiB, and JSON takes a few times as much
_HOW = "Save one with `strop history AGENT --json`, `temporal workflow show -o json` or the download in Temporal's UI."


def load(path: Path) -> WorkflowHistory:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise TooLargeError(f"A history may hold {MOST_BYTES >> 20} MiB, and {path} holds more.")
        document = json.loads(content, object_hook=_still_encoded)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. {_HOW}") from None
    if isinstance(document, dict) and "history" in document and not document.get("nextPageToken"):
        document = document["history"]  # as Temporal's HTTP API gives it
    try:
        return parse({"events": document} if isinstance(document, list) else document)
    except (ValueError, TypeError, ParseError, RecursionError, OverflowError, SystemError) as error:  # all protobuf's
        raise InputError(f"{path} is not a Temporal history: {clip(str(error).rstrip('.'), 200)}. {_HOW}") from None


def _still_encoded(part: dict[str, Json]) -> dict[str, Json]:
    if part.get("encoding") == "json/plain":
        raise InputError(
            "This history's payloads were decoded for reading, and a replay needs them as they were. "
            "Download it again from Temporal's UI, and choose Encoded."
        )
    return part


def parse(document: Json) -> WorkflowHistory:
    if not (isinstance(document, dict) and isinstance(document.get("events"), list) and document["events"]):
        raise ValueError("it has no list of `events`")
    events = sorted(WorkflowHistory.from_json("", document).events, key=lambda event: event.event_id)
    if not events[0].HasField("workflow_execution_started_event_attributes"):
        raise ValueError("it does not begin with the start of a workflow")
    for number, event in enumerate(events, 1):
        if event.event_id != number:
            raise ValueError(f"event {min(number, event.event_id)} is missing, or there twice")
        if event.event_type not in EventType.values():
            raise ValueError(f"event {number} is of no known type")
        if not event.WhichOneof("attributes"):
            raise ValueError(f"event {number} has no attributes")
    started = events[0].workflow_execution_started_event_attributes
    if any(not payload.metadata for payload in started.input.payloads):
        raise ValueError("its payloads were decoded for reading, and a replay needs them encoded")
    # Old servers do not record the id, which the agent's workflow takes its name from.
    return WorkflowHistory(started.workflow_id or "strop/default/unnamed", events)


def kind(event: HistoryEvent) -> str:
    """As "activity_task_scheduled"."""
    return (event.WhichOneof("attributes") or "unknown").removesuffix("_event_attributes")


def title(event: HistoryEvent) -> str:
    """As Temporal's UI names it, with what it is about: "ActivityTaskScheduled survey"."""
    name = EventType.Name(event.event_type).removeprefix("EVENT_TYPE_").title().replace("_", "")
    return f"{name} {subject(event)}".rstrip()


def attributes(event: HistoryEvent) -> Any:
    return getattr(event, f"{kind(event)}_event_attributes")


def subject(event: HistoryEvent) -> str:
    """The name of the activity, workflow, signal or update, if the event has one."""
    found = attributes(event)
    for field in ("activity_type", "workflow_type"):
        if hasattr(found, field):
            return str(getattr(found, field).name)
    if hasattr(found, "accepted_request"):
        return str(found.accepted_request.input.name)
    return str(getattr(found, "signal_name", ""))


def value(payload: Payload) -> Json:
    """None for what is not JSON, since anyone who can reach Temporal can send a signal."""
    try:
        return json.loads(payload.data)
    except (ValueError, RecursionError):
        return None


def fields(payloads: Payloads) -> dict[str, Json]:
    """The first argument or result, if it is an object."""
    found = value(payloads.payloads[0]) if payloads.payloads else None
    return found if isinstance(found, dict) else {}
