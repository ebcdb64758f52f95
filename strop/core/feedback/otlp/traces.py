"""Which runs and feedback one trace holds, from those of its pieces that have come.

A span is exported when it ends, so children come before their parents, and often in another request. A model call is
therefore undecided until its ancestors are known: under an `invoke_agent` it is a step, and otherwise a run.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from strop.core.feedback.items import PASS_MARK, Feedback, Run, parse
from strop.core.feedback.otlp.reading import Piece, structured
from strop.core.values import Json, as_text, clip
from strop.errors import InputError

_MODEL_CALLS = ("chat", "text_completion", "generate_content")
_GOOD = ("pass", "passed", "correct", "relevant", "good", "true", "yes", "thumbs_up")
_BAD = ("fail", "failed", "incorrect", "not_relevant", "irrelevant", "bad", "false", "no", "thumbs_down")


@dataclass
class Found:
    runs: dict[str, list[Run]] = field(default_factory=lambda: defaultdict(list))  # by agent
    feedback: dict[str, list[Feedback]] = field(default_factory=lambda: defaultdict(list))
    refused: list[str] = field(default_factory=list)


def run_id(trace: str, span: str) -> str:
    return f"{trace}-{span}"


def gather(pieces: Sequence[Piece], stored: Mapping[str, str], found: Found) -> None:
    """Add one trace to `found`. `stored` gives the agent of each run that an evaluation names and Strop has."""
    spans = {piece.id: piece for piece in pieces if not piece.evaluation}
    owners = {name: _owner(span, spans) for name, span in spans.items()}
    parts: dict[str, list[Piece]] = defaultdict(list)
    for span in sorted(spans.values(), key=lambda span: span.start):
        if span.operation and (owner := owners[span.id]):
            parts[owner.id] += [] if owner is span else [span]
    for name, steps in parts.items():
        try:
            run = _run(spans[name], steps)
        except InputError as error:
            found.refused.append(str(error))
        else:
            found.runs[_agent(spans[name])].append(run)
    for piece in pieces:
        if piece.evaluation:
            owner, named = owners.get(piece.parent), run_id(piece.trace, piece.parent)
            if not owner and piece.parent in spans and _is_placed(spans[piece.parent], spans):
                if len(parts) != 1:
                    found.refused.append(f"An evaluation is about span {piece.parent}, which is part of no one run.")
                    continue
                owner = spans[next(iter(parts))]
            if owner:
                found.feedback[_agent(owner)].append(as_feedback(piece, run_id(owner.trace, owner.id)))
            elif named in stored:
                found.feedback[stored[named]].append(as_feedback(piece, named))


def _lineage(span: Piece, spans: Mapping[str, Piece]) -> Iterator[Piece]:
    """The span and its known ancestors, the nearest first."""
    met = set()
    while span.id not in met:
        met.add(span.id)
        yield span
        span = spans.get(span.parent, span)


def _is_placed(span: Piece, spans: Mapping[str, Piece]) -> bool:
    *_, top = _lineage(span, spans)
    return top.entry or not top.parent


def _owner(span: Piece, spans: Mapping[str, Piece]) -> Piece | None:
    """The span that stands for the run which this one is part of."""
    outermost = None
    for ancestor in _lineage(span, spans):
        if ancestor.operation == "invoke_agent":
            return ancestor
        if ancestor.operation in _MODEL_CALLS:
            outermost = ancestor
    return outermost if outermost and _is_placed(span, spans) else None


def _agent(span: Piece) -> str:
    told = span.attributes
    in_name = span.name.partition(" ")[2] if span.operation == "invoke_agent" else ""
    return as_text(told.get("strop.agent") or told.get("gen_ai.agent.name") or in_name or told.get("service.name", ""))


def _run(span: Piece, steps: Sequence[Piece]) -> Run:
    told, calls = span.attributes, [step for step in steps if step.operation in _MODEL_CALLS]
    version = re.fullmatch(r"v?([0-9]{1,9})", str(told.get("gen_ai.agent.version")))
    asked = next(filter(None, (_messages(each, "input") for each in (span, *calls[:1]))), [])
    answers = next(filter(None, (_messages(each, "output") for each in (span, *calls[-1:]))), [])
    run = {
        "id": run_id(span.trace, span.id),
        "version": version and int(version[1]),
        "input": asked[0]["content"] if len(asked) == 1 else asked or None,
        "output": answers[-1]["content"] if answers else None,
        "error": span.error,
        "seconds": _seconds(span),
        "tokens": _tokens(span) or sum(map(_tokens, calls)) or None,
        "steps": [_step(step) for step in steps] or None,
        "conversation": told.get("gen_ai.conversation.id") or told.get("session.id"),
        "subject": told.get("user.id"),
        "key": told.get("strop.key"),
    }
    return parse(Run, run, f"Span {span.id}")


def _step(span: Piece) -> Json:
    told, tool = span.attributes, span.attributes.get("gen_ai.tool.name")
    step = {
        "name": f"tool {tool}" if tool else span.name,
        "arguments": structured(told.get("gen_ai.tool.call.arguments")),
        "result": structured(told.get("gen_ai.tool.call.result")),
        "error": span.error,
        "seconds": _seconds(span),
    }
    return {name: value for name, value in step.items() if value is not None}


def _seconds(span: Piece) -> float | None:
    return (span.end - span.start) / 1e9 if 0 < span.start <= span.end < 2**64 else None


def _tokens(span: Piece) -> float:
    counts = [span.attributes.get(f"gen_ai.usage.{side}_tokens") for side in ("input", "output")]
    return sum(count for count in counts if isinstance(count, int | float))


def _messages(span: Piece, side: str) -> list[Json]:
    """The system prompt is the agent's own, and so no part of its input."""
    value = structured(span.attributes.get(f"gen_ai.{side}.messages"))
    if not (isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)):
        return [] if value is None else [{"role": "user", "content": value}]
    return [{"role": item["role"], "content": _content(item)} for item in value if item["role"] != "system"]


def _content(message: dict[str, Json]) -> Json:
    parts = message.get("parts", message.get("content"))
    if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
        said = [part for part in parts if part.get("type") != "reasoning"]
        if all(part.get("type") == "text" for part in said):
            return "".join(as_text(part.get("content", part.get("text", ""))) for part in said)
    return parts


def as_feedback(evaluation: Piece, run: str | None = None) -> Feedback:
    """Raises InputError for an evaluation that cannot be read without a guess."""
    told = evaluation.attributes
    name = clip(told.get("gen_ai.evaluation.name") or "unnamed")
    where, label = f"The evaluation {name!r}", told.get("gen_ai.evaluation.score.label")
    if told.get("error.type"):
        raise InputError(f"{where} itself failed ({clip(told['error.type'])}), which says nothing of the agent.")
    score = _score(told, where)
    comment = told.get("gen_ai.evaluation.explanation")
    if not comment and label is not None and (score is None or score < PASS_MARK):
        comment = f"{name}: {label}"
    item = {"id": f"otlp-{evaluation.id}", "run": run, "score": score, "comment": comment, "author": name}
    return parse(Feedback, item | {"expected": told.get("strop.expected")}, where)


def _score(told: Mapping[str, Json], where: str) -> float | None:
    value = told.get("gen_ai.evaluation.score.value")
    if value is None:
        label = str(told.get("gen_ai.evaluation.score.label")).lower()
        return 1 if label in _GOOD else 0 if label in _BAD else None
    worst, best = told.get("strop.score.worst", 0), told.get("strop.score.best", 1)
    numbers = all(isinstance(number, int | float) for number in (value, worst, best))
    if not numbers or worst == best or not min(worst, best) <= value <= max(worst, best):
        raise InputError(
            f"{where} has the score {clip(value)}, which is not a number from {clip(worst)} to {clip(best)}. "
            "Give its scale in the attributes `strop.score.worst` and `strop.score.best`."
        )
    return abs(float((value - worst) / (best - worst)))
