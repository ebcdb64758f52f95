"""Where a line came from: the version, who made it, and the feedback behind it."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from strop.core.feedback.cases import case_id
from strop.core.trial.scoring import same
from strop.core.values import Json, clip, counted

MOST_SHOWN = 10
MOST_COUNTED = 1_000

Maker = Literal["registered", "edited", "told", "proposed", "agent", "introspection", "cycle"]
Basis = Literal["row", "patch", "cycle", "none"]


class Grounds(BaseModel):
    """Why one candidate was made. It tells of its own patch alone, not of those that it builds on."""

    proposer: str
    parents: list[str] = []  # the candidates that it took lines from
    reasons: dict[str, str] = {}  # by file
    cause: str | None = None
    cases: list[str] = []  # the failures that it was written for


class Origin(BaseModel):
    """A version, as the source of lines."""

    version: int
    at: datetime
    cycle: int | None = None
    maker: Maker
    by: str | None = None
    approved_by: str | None = None
    merged_by: str | None = None  # who registered it, if the cycle's proposal went to git
    trigger: str | None = None
    verdict: str | None = None
    evidence: str | None = None
    words: str | None = None  # of a `tell`

    @property
    def story(self) -> str:
        made = {
            "registered": f"the first version, registered by {self.by}",
            "edited": f"the owner's edit, registered by {self.by}",
            "told": f"cycle {self.cycle}, told by {self.by}",
            "proposed": f"cycle {self.cycle}, proposed by {self.by}",
            "agent": f"cycle {self.cycle}, the agent's own proposal",
            "introspection": f"cycle {self.cycle}, suggested by introspection",
            "cycle": f"cycle {self.cycle}",
        }[self.maker]
        approved = f", approved by {self.approved_by}" if self.approved_by and self.maker != "told" else ""
        merged = f", merged in git and registered by {self.merged_by}" if self.merged_by else ""
        return f"v{self.version} ({self.at:%Y-%m-%d}): {made}{approved}{merged}"


class Witness(BaseModel):
    """One item of feedback, or a case that has none."""

    id: str | None = None
    case: str | None = None
    run: str | None = None
    author: str | None = None
    at: datetime | None = None
    input: Json = None
    output: Json = None
    expected: Json = None
    score: float | None = None
    comment: str | None = None
    crash: bool = False
    failure: bool = False
    replaced: bool = False

    def lines(self) -> list[str]:
        if self.id is None:
            name = f"case {str(self.case)[:8]}, which has no feedback"
        else:
            name = "a crash" if self.crash else f"{self.id}{f' from {self.author}' if self.author else ''}"
            name += f" on {self.at:%Y-%m-%d}" + (f", run {self.run}" if self.run else "")
            name += ", since replaced by a correction" if self.replaced else ""
        told = {name: getattr(self, name) for name in ("input", "output", "expected", "score", "comment")}
        return [name, *(f"  {key:9}{_brief(value)}" for key, value in told.items() if value is not None)]


class Stretch(BaseModel):
    line: int  # the first, from 1
    lines: list[str]
    origin: Origin


class Reason(BaseModel):
    """Why one line is there."""

    proposer: str | None = None
    made_in: int | None = None  # the cycle that wrote it, which may be earlier than the one that published it
    reason: str | None = None
    cause: str | None = None
    basis: Basis = "none"  # how closely `feedback` is tied to the line
    feedback: list[Witness] = []
    count: int = 0


class Explanation(BaseModel):
    agent: str
    version: int
    file: str
    stretches: list[Stretch]
    why: Reason | None = None  # only if one line was asked about

    def text(self) -> str:
        if not self.stretches:
            return f"{self.file} is empty in v{self.version}."
        return "\n\n".join(self._of_line(self.why) if self.why else self._of_file())

    def _of_file(self) -> list[str]:
        last = self.stretches[-1]
        width = len(str(last.line + len(last.lines) - 1))
        parts = [f"{self.file} in v{self.version} of {self.agent}"]
        for stretch in self.stretches:
            lines = [f"  {number:{width}}  {line}" for number, line in enumerate(stretch.lines, stretch.line)]
            parts.append("\n".join([stretch.origin.story, *lines]))
        return [*parts, "Add :LINE to the file's name for a line's reason and the feedback behind it."]

    def _of_line(self, why: Reason) -> list[str]:
        (stretch,) = self.stretches
        origin = stretch.origin
        earlier = f", in cycle {why.made_in}" if why.made_in not in (None, origin.cycle) else ""
        rows = {
            "words": origin.words,
            "trigger": origin.trigger if origin.maker == "cycle" else None,
            "cause": why.cause,
            "proposer": why.proposer and origin.maker == "cycle" and f"{why.proposer}{earlier}",
            "reason": why.reason,
            "verdict": origin.verdict and origin.maker != "told" and f"{origin.verdict}: {origin.evidence}",
        }
        parts = [
            f"{self.file}:{stretch.line} in v{self.version} of {self.agent}\n  {stretch.lines[0]}",
            "\n".join([f"It came with {origin.story}", *(f"  {k:9}{_brief(v, 600)}" for k, v in rows.items() if v)]),
        ]
        if heading := _heading(why, origin):
            rest = why.count - len(why.feedback)
            more = [f"and {'over ' if why.count > MOST_COUNTED else ''}{min(rest, MOST_COUNTED - MOST_SHOWN):,} more"]
            lines = [line for item in why.feedback for line in item.lines()] + (more if rest else [])
            parts.append("\n".join([heading, *(f"  {line}" for line in lines)]))
        return [*parts, f"See the whole change with `strop report {self.agent} --version {origin.version}`."]


def _heading(why: Reason, origin: Origin) -> str | None:
    if origin.maker != "cycle":
        return None
    return {
        "row": "The row came from",
        "patch": "This patch was written for",
        "cycle": f"No single item is tied to this patch. Cycle {why.made_in or origin.cycle} as a whole took up "
        + (f"over {MOST_COUNTED:,} failures" if why.count > MOST_COUNTED else counted(why.count, "failure")),
        "none": "No feedback is tied to this patch, and its cycle took up none.",
    }[why.basis]


def _brief(value: Json, length: int = 200) -> str:
    return " ".join(clip(f"{value:g}" if isinstance(value, float) else value, length).split())


def maker(proposal: Json, proposer: str | None) -> Maker:
    """Who is behind a cycle's proposal. `proposer` is that of its candidate."""
    if proposal.get("told"):
        return "told"
    if proposer in ("agent", "introspection"):
        return "agent" if proposer == "agent" else "introspection"
    return "proposed" if proposer == "owner" else "cycle"


def example_in(line: str) -> tuple[str, Json] | None:
    """The case that a row of examples stands for, and the row's answer."""
    try:
        row = json.loads(line)
        return case_id(row["input"]), row["output"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def teacher(answer: Json, said: Sequence[Witness]) -> Witness | None:
    """Of all that was said of one case, newest first: the last to ask for this answer, or the first to praise it."""
    asked = [item for item in said if item.expected is not None and same(item.expected, answer)]
    praised = [item for item in said if item.score is not None and not item.failure and same(item.output, answer)]
    return next(iter([*asked, *reversed(praised)]), None)


def complainants(said: Sequence[Witness]) -> list[Witness]:
    """What made one case a failure: its complaints, or else what gave the answer that the sandbox missed."""
    return (
        [item for item in said if item.failure] or [item for item in said if item.expected is not None] or [*said[:1]]
    )
