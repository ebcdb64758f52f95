"""Rules that mark a run as suspect, with no model. Their phrases are English, but for the owner's `abstentions`."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from strop.core.feedback.conversations import is_message, is_transcript, is_users, said
from strop.core.feedback.items import Run
from strop.core.values import Json, canonical, texts_in
from strop.core.warning_signs import READ, abstains

DESCRIPTIONS = {
    "objects": "the user objected",
    "asks_again": "the user asked again",
    "tool_failed": "a tool failed",
    "tool_loop": "a tool was called in a loop",
    "step_limit": "a step limit was hit",
    "gives_up": "the agent gave up",
}
LOOP = 3  # calls with the same arguments and result
LEAST_WORDS = 2  # so that a second "yes" is no repeated question
KEPT_WORDS = 2 / 3

_OBJECTS = re.compile(
    r"\b(?:that|this)(?:'?s| is| was) (?:(?:just|completely|totally|still|all) )?"
    r"(?:wrong|incorrect|false|useless|nonsense|unacceptable|unhelpful|not (?:right|correct|true|helpful|acceptable))\b"
    r"|\b(?:that|this) (?:isn'?t|can'?t be|doesn'?t (?:seem|sound|look)) (?:right|correct|true|helpful)\b"
    r"|(?:\bnot|n'?t) what i (?:asked|meant|said|wanted|need|requested|was asking)"
    r"|\byou(?:'?re| are| got it) (?:wrong|mistaken|not (?:listening|helping))\b"
    r"|\byou(?:'ve| have)? (?:misunderstood|made a mistake|got the wrong|(?:didn'?t|did not|haven'?t) answer)"
    r"|\b(?:that|this|it still) (?:didn'?t|did not|doesn'?t|does not) (?:work|help|answer)\b"
    r"|\bi (?:already|just) (?:told you|said|gave you)\b|\bi (?:didn'?t|did not|never) (?:ask|say)\b"
    r"|\bthere (?:must|might|may|seems to) (?:be|have been) (?:a|an|some) (?:mistake|error|misunderstanding|mix-?up)\b"
    r"|\b(?:speak|talk) (?:to|with) (?:a|your) (?:human|real person|supervisor|manager)\b"
    r"|\A\W*(?:no+\W+i (?:said|meant|asked)\b|(?:wrong|incorrect|wrong answer|try again)\s*(?:[.,!]|\Z))",
    re.IGNORECASE,
)
# As LangGraph, LangChain, the OpenAI and Claude agent SDKs, Pydantic AI and smolagents word it.
_LIMIT_ERROR = re.compile(
    r"recursion.?limit|GraphRecursionError|max(?:imum)?[ _]?(?:number of )?(?:turns|steps|iterations)"
    r"|(?:step|iteration|turn|tool.calls?)[ _]limit|the request_limit",
    re.IGNORECASE,
)
_LIMIT_ANSWER = re.compile(r"\A\W*(?:agent stopped due to|sorry, need more steps|reached max(?:imum)? )", re.IGNORECASE)
_ERROR_RESULT = re.compile(
    r'\A\s*(?:\w*(?:error|exception)\s*:|an error occurred|traceback \(|\{\s*"error"\s*:\s*["{])', re.IGNORECASE
)
_FILLER = re.compile(
    "a|again|an|and|are|asked|can|could|do|does|hello|hey|hi|i|is|just|me|my|no|ok|okay|please|s|said|so|tell|the|to"
    "|would|you"
)


def signs(run: Run, abstentions: Sequence[str] = ()) -> list[str]:
    """What one run shows. With no `conversation` to find the next run by, its earlier turns are read too."""
    messages = messages_of(run)
    asked = [place for place, message in enumerate(messages) if is_users(message)]
    read = messages[asked[-1] :] if run.conversation and asked else messages
    answer = _answer(messages)
    calls = run.tool_calls or ()
    repeats = Counter(canonical([call.name, call.arguments, call.result]) for call in calls)
    repeats = repeats or Counter(canonical(call) for message in read for call in _requested(message))
    shown = {
        "tool_failed": any(call.error or is_error(call.result) for call in calls) or any(map(_reports_error, read)),
        "tool_loop": max(repeats.values(), default=0) >= LOOP,
        "step_limit": _LIMIT_ERROR.search((run.error or "")[-READ:]) or _LIMIT_ANSWER.match(_text(answer)),
        "gives_up": not run.error and abstains(answer, abstentions),
    }
    found = {name for name, is_shown in shown.items() if is_shown}
    for first, second in () if run.conversation else pairwise(asked):
        if (between := _answer(messages[first:second])) is not None:
            found.update(_reaction(messages[first], between, messages[second]))
    return [name for name in DESCRIPTIONS if name in found]


def reaction(run: Run, following: Run) -> list[str]:
    """What the next turn of the conversation says of `run`."""
    before, after = messages_of(run), messages_of(following)
    asked, reply = (next(filter(is_users, reversed(messages)), None) for messages in (before, after))
    return _reaction(asked, _answer(before), reply) if reply else []


def _reaction(asked: Json, answer: Json, reply: Json) -> list[str]:
    text = _text(reply)
    if _OBJECTS.search(text):
        return ["objects"]
    # Another word in place of one makes another question, and more words may be what the agent asked for.
    old, new = _words(_text(asked)), _words(text)
    fewer, more = sorted((old, new), key=len)
    reworded = fewer < more and len(fewer) >= KEPT_WORDS * len(more) and "?" not in _text(answer)
    return ["asks_again"] if len(fewer) >= LEAST_WORDS and (old == new or reworded) else []


def _words(text: str) -> set[str]:
    return {word for word in re.findall(r"\w+", text.casefold()) if not _FILLER.fullmatch(word)}


def messages_of(run: Run) -> list[Json]:
    """The run as one transcript. An output may be the whole of it, as LangGraph's is."""

    def listed(value: Json, role: str) -> list[Json]:
        value = value.get("messages", value) if isinstance(value, dict) else value
        if value is None or is_transcript(value):
            return value or []
        return [value if is_message(value) else {"role": role, "content": value}]

    given, answered = listed(run.input, "user"), listed(run.output, "assistant")
    return answered if any(map(is_users, answered)) else given + answered


def _answer(messages: Sequence[Json]) -> Json:
    last = messages[-1] if messages else {}
    return last.get("content") if last.get("role") == "assistant" else None


def _text(value: Json) -> str:
    texts = texts_in(said(value) if is_message(value) else value)
    return " ".join(text[:READ] for key, text in texts if key not in ("role", "type"))[:READ].replace("\u2019", "'")


def _blocks(value: Json) -> list[dict[str, Json]]:
    return [block for block in value if isinstance(block, dict)] if isinstance(value, list) else []


def _requested(message: dict[str, Json]) -> list[tuple[Json, Json]]:
    """The name and arguments of each call, as OpenAI's and Anthropic's messages give them."""
    calls = _blocks([call.get("function", call) for call in _blocks(message.get("tool_calls"))])
    calls += [block for block in _blocks(message.get("content")) if block.get("type") == "tool_use"]
    return [(call.get("name"), [call.get(name) for name in ("arguments", "args", "input")]) for call in calls]


def _reports_error(message: dict[str, Json]) -> bool:
    if message.get("role") == "tool":
        return is_error(said(message))
    results = [block for block in _blocks(message.get("content")) if block.get("type") == "tool_result"]
    return any(block.get("is_error") or is_error(block.get("content")) for block in results)


def is_error(result: Json) -> bool:
    """Many tools return their error, so that the model can read it."""
    if isinstance(result, dict):
        return bool(result.get("error") or result.get("is_error") or result.get("isError"))
    return isinstance(result, str) and bool(_ERROR_RESULT.match(result[:READ]))
