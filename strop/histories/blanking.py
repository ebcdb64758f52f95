"""Taking a subject's data out of a history, so that it still replays."""

import json
from collections.abc import Iterator

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import History, HistoryEvent

from strop.core.messages import SEPARATOR
from strop.core.safety.erasure import Theirs


def blanked(raw: bytes, theirs: Theirs) -> bytes | None:
    """None if it holds nothing of theirs. With no record of theirs to go by, only their signals can be known."""
    history, changed = History.FromString(raw), False
    for event in history.events:
        if signals := _signals(event):
            for payload in signals:
                changed |= _put(payload, SEPARATOR.join(map(theirs.blank_signal, payload.data.split(SEPARATOR))))
        elif theirs:
            for part in _parts(event):
                changed |= _blank_message(part, theirs) if isinstance(part, Payload) else _blank_failure(part, theirs)
    return history.SerializeToString() if changed else None


def _signals(event: HistoryEvent) -> list[Payload]:
    """Each stands in a history twice: as it came, and in the batch that stored it."""
    signaled, activity = (
        event.workflow_execution_signaled_event_attributes,
        event.activity_task_scheduled_event_attributes,
    )
    if signaled.signal_name not in ("", "finished"):
        return list(signaled.input.payloads)
    return list(activity.input.payloads[1:]) if activity.activity_type.name == "store_signals" else []


def _parts(message: Message) -> Iterator[Payload | Failure]:
    if isinstance(message, Payload | Failure):
        yield message
    for field, value in message.ListFields():
        if field.message_type:
            if isinstance(value, Message):
                value = [value]
            for inner in value.values() if hasattr(value, "values") else value:
                if isinstance(inner, Message):
                    yield from _parts(inner)


def _blank_message(payload: Payload, theirs: Theirs) -> bool:
    try:
        value = json.loads(payload.data)
        new = theirs.blank_message(value)
    except (ValueError, RecursionError):
        return False
    return new != value and _put(payload, json.dumps(new).encode())


def _blank_failure(failure: Failure, theirs: Theirs) -> bool:
    before = failure.message, failure.stack_trace
    failure.message, failure.stack_trace = after = tuple(map(theirs.quotes.blank, before))
    return after != before


def _put(payload: Payload, data: bytes) -> bool:
    changed, payload.data = payload.data != data, data
    return changed
