"""What an agent's runs say of it when nobody complains. Whatever is quoted from a run is masked."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from statistics import median
from typing import ClassVar, Literal

from pydantic import BaseModel

from strop.core import warning_signs
from strop.core.agent.manifest import Manifest
from strop.core.agent.snapshot import Files
from strop.core.diagnose import prompt_context, scanning, trouble
from strop.core.diagnose.trouble import is_error
from strop.core.feedback.conversations import last_words
from strop.core.feedback.items import Run
from strop.core.guard import tools
from strop.core.safety.masking import mask
from strop.core.values import Json, as_text, clip, counted, last_line

MOST_LISTED = 5
MOST_WORDS = 10
MOST_TOOLS = 50
OUTLIER = 3  # times the median
LEAST_SLOW = 0.1  # seconds; nobody waits for less

_WORD = re.compile(r"(?<![\[\w])[^\W\d_]{4,30}\b")  # not a mask's label
_EMPTY_WORDS = re.compile(
    "about|also|been|could|does|from|have|hello|here|into|just|please|should|some|than|thanks?|that|their|them|then"
    "|there|they|this|want|were|what|when|where|which|will|with|would|your"
)


SignName = Literal["abstentions", "errors", "seconds", "cost", "tokens"]


class Example(BaseModel):
    run: str
    input: str
    what: str


class Sign(BaseModel):
    count: int = 0
    examples: list[Example] = []
    runs: list[str] = []  # the ids of all that are counted


class Spread(Sign):
    """`count` is of the runs far above the median."""

    median: float
    p95: float


class ToolUse(BaseModel):
    calls: int = 0
    failures: int = 0


class Usage(BaseModel):
    subjects: int = 0
    conversations: int = 0
    keys: dict[str, int] = {}
    words: dict[str, int] = {}  # how many inputs hold each
    summary: str = ""  # a model's


class Advice(BaseModel):
    summary: str
    outcome: str = ""  # why it is in no proposal, if it is not


class Introspection(BaseModel):
    KEY: ClassVar[str] = "Introspection"

    agent: str
    version: int
    at: datetime
    runs: int = 0
    newest_run: str | None = None
    usage: Usage = Usage()
    abstentions: Sign = Sign()
    errors: Sign = Sign()
    seconds: Spread | None = None
    cost: Spread | None = None
    tokens: Spread | None = None
    tools: dict[str, ToolUse] = {}
    unused_tools: list[str] = []
    drift: str | None = None
    suggestions: list[Advice] = []
    cycle: int | None = None
    notes: list[str] = []

    def for_a_model(self) -> Json:
        """Without the examples, any of which may be a held-out case."""
        figures = self.model_dump(mode="json", exclude={"at", "newest_run", "cycle", "notes"}, exclude_none=True)
        for section in figures.values():
            if isinstance(section, dict) and isinstance(section.get("examples"), list):
                del section["examples"], section["runs"]
        return figures

    def text(self) -> str:
        title = f"{self.agent} v{self.version}, {self.at:%Y-%m-%d %H:%M} UTC: {counted(self.runs, 'run')} read"
        lines = [title, *(self._findings() if self.runs else [])]
        for advice in self.suggestions:
            lines += [f"Suggestion: {advice.summary}", *([f"  not proposed: {advice.outcome}"] * bool(advice.outcome))]
        if self.cycle:
            lines.append(f"Cycle {self.cycle} takes the proposal through the guards and the gate.")
        return "\n".join([*lines, *self.notes])

    def _findings(self) -> list[str]:
        usage = self.usage
        people = {"subjects": usage.subjects, "conversations": usage.conversations}
        lines = [f"Use: {usage.summary}"] if usage.summary else []
        for name, counts in (("Served", people), ("Keys", usage.keys), ("Common words", usage.words)):
            if listed := ", ".join(f"{label} {count:,}" for label, count in counts.items() if count):
                lines.append(f"{name}: {listed}")
        for name, sign in (("Abstentions", self.abstentions), ("Errors", self.errors)):
            lines += [f"{name}: {sign.count:,} ({sign.count / self.runs:.1%})", *_quoted(sign)]
        spreads = ("Slow", "seconds", self.seconds), ("Costly", "cost", self.cost), ("Long", "tokens", self.tokens)
        for name, measure, spread in spreads:
            if spread:
                figures = f"median {amount(spread.median, measure)}, 95th percentile {amount(spread.p95, measure)}"
                lines += [f"{name} runs: {spread.count:,} ({figures})", *_quoted(spread)]
        lines += [
            f"Tool {name}: {counted(use.calls, 'call')}, {use.failures:,} failed" for name, use in self.tools.items()
        ]
        if self.unused_tools:
            lines.append(f"Unused tools: {', '.join(self.unused_tools)}")
        enough = self.runs >= 2 * warning_signs.LEAST_INPUTS
        return [*lines, f"Drift: {self.drift or ('none shows' if enough else 'too few runs to tell')}"]


def amount(value: float, measure: str) -> str:
    """A run's "seconds", "cost" or "tokens", to three figures and with no exponent."""
    if measure == "tokens":
        return counted(round(value), "token")
    if measure == "cost":
        return f"${value:,.2f}" if value >= 0.1 or not value else f"${_three_figures(value)}"
    return f"{_three_figures(value * 1_000)} ms" if 0 < value < 0.1 else f"{_three_figures(value)} s"


def _three_figures(value: float) -> str:
    places = min(2 - math.floor(math.log10(value)), 9) if 0 < value < 100 else 0
    return f"{value:,.{places}f}".rstrip("0").rstrip(".") if places else f"{value:,.0f}"


def _quoted(sign: Sign) -> list[str]:
    more = [f"  and {len(sign.runs) - len(sign.examples):,} more, which the dashboard and --json list"]
    lines = [f"  {each.run}: {each.input!r} -> {each.what}" for each in sign.examples]
    return lines + more * (len(sign.runs) > len(sign.examples))


def _short(value: Json, role: str = "user") -> str:
    return clip(" ".join(as_text(prompt_context.shown(last_words(value, role))).split()), 120)


def _sign(runs: Sequence[Run], what: Callable[[Run], Json]) -> Sign:
    """The last of `runs` are quoted."""
    quoted = [
        Example(run=run.id, input=_short(run.input), what=_short(what(run), "assistant")) for run in runs[-MOST_LISTED:]
    ]
    return Sign(count=len(runs), examples=quoted[::-1], runs=[run.id for run in reversed(runs)])


def _outliers(runs: Sequence[Run], measure: str) -> tuple[list[float], list[Run]]:
    """All the readings, and the runs far above their median. Both rise."""
    measured = sorted((r for r in runs if getattr(r, measure) is not None), key=lambda run: getattr(run, measure))
    values = [getattr(run, measure) for run in measured]
    # Runs that cost nothing, such as answers from a cache, would make an outlier of every other.
    bar = max(OUTLIER * median([*filter(None, values)] or [0]), LEAST_SLOW if measure == "seconds" else 0)
    return values, [run for run in measured if getattr(run, measure) > bar]


def _spread(runs: Sequence[Run], measure: str) -> Spread | None:
    values, far = _outliers(runs, measure)
    if not values:
        return None
    sign = _sign(far, lambda run: amount(getattr(run, measure), measure))
    return Spread(**vars(sign), median=median(values), p95=values[(len(values) * 95 - 1) // 100])


def _by_sign(manifest: Manifest, runs: Sequence[Run]) -> dict[str, list[Run]]:
    found: dict[str, list[Run]] = {sign: [] for sign in trouble.DESCRIPTIONS}
    talks = defaultdict(list)
    for run in runs:
        talks[run.conversation].append(run)
    marks = [(run, trouble.signs(run, manifest.abstentions)) for run in runs]
    marks += [mark for talk, turns in talks.items() if talk for mark in scanning.reactions((), turns)]
    for run, signs in marks:
        for sign in signs:
            found[sign].append(run)
    return found


def _usage(runs: Sequence[Run]) -> Usage:
    texts = (" ".join(_texts(prompt_context.shown(run.input))).casefold() for run in runs)
    words = Counter(word for text in texts for word in sorted(set(_WORD.findall(text))))
    common = [(word, count) for word, count in words.most_common() if count > 2 and not _EMPTY_WORDS.fullmatch(word)]
    return Usage(
        subjects=len({run.subject for run in runs} - {None}),
        conversations=len({run.conversation for run in runs} - {None}),
        keys=dict(Counter(_short(run.key) for run in runs if run.key).most_common(MOST_WORDS)),
        words=dict(common[:MOST_WORDS]),
    )


def _texts(value: Json) -> list[str]:
    if isinstance(value, dict):
        return _texts([item for name, item in value.items() if name not in ("role", "type")])
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def study(manifest: Manifest, files: Files, version: int, runs: Sequence[Run], now: datetime) -> Introspection:
    """`runs` are oldest first. Drift is between their older half and their newer one."""
    used: dict[str, ToolUse] = defaultdict(ToolUse)
    for call in (call for run in runs for call in run.tool_calls or ()):
        used[call.name].calls += 1
        used[call.name].failures += bool(call.error) or is_error(call.result)
    declared = {name for p, file in files.items() if manifest.kind_of(p) == "tools" for name in tools.offered(p, file)}
    declared |= set(manifest.tools.required)
    inputs = [run.input for run in runs if run.input is not None]
    moved = warning_signs.drift(inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :])
    notes = [] if runs else ["No run has been sent. The SDK sends them, and so can any client of the API."]
    if runs and declared and not used:
        notes.append("No run records a tool call. If tools are called, record them with `strop.tool`.")
    listed = sorted(used.items(), key=lambda item: (-item[1].failures, -item[1].calls))[:MOST_TOOLS]
    return Introspection(
        agent=manifest.name,
        version=version,
        at=now,
        runs=len(runs),
        newest_run=runs[-1].id if runs else None,
        usage=_usage(runs),
        abstentions=_sign(_by_sign(manifest, runs)["gives_up"], lambda run: run.output),
        errors=_sign([run for run in runs if run.error], lambda run: last_line(run.error or "")),
        seconds=_spread(runs, "seconds"),
        cost=_spread(runs, "cost"),
        tokens=_spread(runs, "tokens"),
        tools={_short(name): use for name, use in listed},
        unused_tools=sorted(declared - used.keys()) if runs else [],
        drift=mask(str(moved)) if moved else None,
        notes=notes,
    )


def worth_showing(manifest: Manifest, runs: Sequence[Run], each: int) -> list[Run]:
    """The latest runs with each sign of trouble, and the latest of all. One for each input."""
    runs = [run for run in runs if run.input is not None]
    sorts = [
        *_by_sign(manifest, runs).values(),
        [run for run in runs if run.error],
        *(_outliers(runs, measure)[1] for measure in ("seconds", "cost", "tokens")),
        runs,
    ]
    distinct = [list({as_text(run.input): run for run in reversed(sort)}.values())[:each] for sort in sorts]
    return list({run.id: run for sort in distinct for run in sort}.values())
