"""A run, or a whole conversation, as the messages and tool calls that a person reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from strop.core.diagnose.trouble import is_error
from strop.core.feedback import otlp_messages
from strop.core.feedback.conversations import is_message, is_transcript
from strop.core.feedback.otlp_messages import CALL, RESULT, Message, structured
from strop.core.values import Json, as_text

Record = Mapping[str, Json]


@dataclass
class Entry:
    """Something that was said, or a call of a tool with what came of it."""

    kind: Literal["message", "call", "error"]
    name: str  # the speaker's role, or the tool's name
    value: Json = None  # the words, or the arguments
    result: Json = None
    answered: bool = False  # the call's result was recorded, though it may be null
    failed: bool = False


@dataclass(frozen=True)
class Turn:
    run: str
    entries: list[Entry]
    history: list[Entry] = field(default_factory=list)  # what its input held before the user's last words


def entries(value: Json, role: str = "user") -> list[Entry]:
    """Of a list of messages in any API's format, or of one value that `role` sent."""
    return _entries(_messages(value, role))


def turn(run: Record) -> Turn:
    asked, output = _messages(run.get("input"), "user"), _messages(run.get("output"), "assistant")
    if output[: len(asked)] == asked:  # a graph returns all its messages
        output = output[len(asked) :]
    elif output and asked[-len(output) :] == output:  # the application appended the answer before it sent the run
        asked = asked[: -len(output)]
    before = max(len(otlp_messages.split(asked)[0]) - 1, 0)
    own = _entries([*asked[before:], *output])
    # Tool calls may stand both in the messages and in the run's own list.
    history = _entries(asked[:before])
    shown = [each for each in (*own, *([] if run.get("conversation") else history)) if each.kind == "call"]
    more = []
    for call in map(_recorded, run.get("tool_calls") or ()):
        twin = next((each for each in shown if (each.name, each.value or {}) == (call.name, call.value)), None)
        if twin is None:
            more.append(call)
        else:
            shown = [each for each in shown if each is not twin]
            if call.failed or not twin.answered:
                twin.result, twin.answered, twin.failed = call.result, call.answered, call.failed
    place = len(own)
    while place and own[place - 1].kind == "message" and own[place - 1].name == "assistant":
        place -= 1
    own[place:place] = more
    if run.get("error"):
        own.append(Entry("error", "error", run["error"]))
    return Turn(run["id"], own, history)


def conversation(earlier: Sequence[Record], run: Record, later: Sequence[Record]) -> list[Turn]:
    """Each message stands once, whether a run carries one turn or all that went before."""
    turns = [turn(each) for each in (*earlier, run, *later)]
    if _said(turns[len(earlier)].history) > _said(turns[0].history) + len(earlier):
        turns = turns[len(earlier) :]  # its own input goes further back than the earlier runs do
    return [turns[0], *(Turn(each.run, each.entries) for each in turns[1:])]


def _said(them: Sequence[Entry]) -> int:
    return sum(each.kind == "message" and each.name == "user" for each in them)


def _recorded(call: Record) -> Entry:
    if error := call.get("error"):
        told = ": ".join([error["type"], *map(as_text, error.get("args", ()))])
        return Entry("call", call["name"], call.get("arguments", {}), told, answered=True, failed=True)
    result = structured(call.get("result"))
    return Entry("call", call["name"], call.get("arguments", {}), result, not call.get("lost"), is_error(result))


def _messages(value: Json, role: str) -> list[Message]:
    if value is None:
        return []
    if isinstance(value, dict) and value.keys() == {"messages"} and is_transcript(value["messages"]):
        value = value["messages"]
    if not (is_transcript(value) or is_message(value)):
        return [_plain(role, value)]
    return [_message(item) for item in (value if isinstance(value, list) else [value])]


def _message(item: dict[str, Json]) -> Message:
    found = otlp_messages.message(item)
    if not found or not found["parts"]:
        return _plain(as_text(item.get("role", item.get("type", "other"))), item)
    blocks = item["content"] if isinstance(item.get("content"), list) else []
    failed = [block.get("tool_use_id") for block in blocks if isinstance(block, dict) and block.get("is_error")]
    parts = [
        part | {"failed": True} if part.get("type") == RESULT and part.get("id") in failed else part
        for part in found["parts"]
    ]
    return found | {"parts": parts}


def _plain(role: str, value: Json) -> Message:
    return {"role": role, "parts": [{"type": "text", "content": value}]}


def _entries(messages: Sequence[Message]) -> list[Entry]:
    found: list[Entry] = []
    waiting: dict[str, list[Entry]] = {}  # by the call's id, which some APIs leave out or use twice
    for message in messages:
        for part in message["parts"]:
            kind, call_id = part.get("type"), as_text(part.get("id"))
            if kind == CALL:
                found.append(Entry("call", as_text(part.get("name") or "tool"), structured(part.get("arguments"))))
                waiting.setdefault(call_id, []).append(found[-1])
            elif kind == RESULT:
                if waiting.get(call_id):
                    call = waiting[call_id].pop(0)
                else:
                    found.append(call := Entry("call", "tool"))
                call.result, call.answered = _result(part.get("response")), True
                call.failed = "failed" in part or is_error(call.result)
            else:
                found.append(Entry("message", message["role"], _words(part)))
    return found


def _words(part: dict[str, Json]) -> Json:
    match part:
        case {"type": "text"}:
            return part.get("content")
        case {"type": "image" | "image_url" | "input_image" | "input_audio" | "document" | "file" as kind}:
            return f"[{kind.removeprefix('input_').removesuffix('_url')}]"
    return part


def _result(value: Json) -> Json:
    """Anthropic's API gives a result in blocks."""
    if value and isinstance(value, list) and all(isinstance(it, dict) and it.get("type") == "text" for it in value):
        value = "".join(as_text(block.get("text", "")) for block in value)
    return structured(value)
