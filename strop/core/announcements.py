"""The report that announces a version, and the shape in which each channel takes news.

A report quotes users and models. So in a chat it is plain text that can mention nobody, link nowhere and style nothing.
"""

import base64
import hmac
import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import ClassVar, Literal

from pydantic import BaseModel

from strop.core import messages as m
from strop.core.agent.snapshot import Change
from strop.core.cost import Spent
from strop.core.diagnose.diagnosis import Cause
from strop.core.explain.cycle_summary import chance, loss, plain, reason_with_loss
from strop.core.trial.gate import Evidence, Tally
from strop.core.values import Json, counted, storable

MOST_EDITS_PER_FILE = 10

SLACK_CHARACTERS = 3_000  # in a section block
DISCORD_CHARACTERS = 2_000
WEBHOOK_BYTES = 20_000  # what Standard Webhooks advises
SHORTEST_DECODED = 16
SHORTEST_SECRET = 24

_DISCORD_NO_PREVIEWS = 4
_GAP = "\u200b"  # a space of no width
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200e\u200f\u202a-\u202e\u2066-\u2069]")


class Edit(BaseModel):
    file: str
    line: int
    added: int
    removed: int
    reason: str


class Lost(Edit):
    """A learned change that an owner's edit takes out. `added` of its lines are gone, and `removed` are back."""

    version: int
    cycle: int | None

    def text(self) -> str:
        return f"v{self.version}, {self.file}:{self.line} (+{self.added} -{self.removed}): {self.reason}"


class Growth(BaseModel):
    """Means per run in the trial. A scorer that can be pleased by padding shows up here."""

    KEY: ClassVar[str] = "Growth"

    live_characters: float = 0
    proposal_characters: float = 0
    live_tokens: float = 0
    proposal_tokens: float = 0
    metrics: dict[str, tuple[float, float]] = {}  # the owner's own, weighted to traffic
    live_seconds: float = 0
    proposal_seconds: float = 0


class Report(BaseModel):
    agent: str
    from_version: int | None
    to_version: int | None  # None for a proposal that is not published
    cycle: int | None = None
    trigger: str
    problems: list[Cause] = []
    notes: list[str] = []
    edits: list[Edit] = []
    lost: list[Lost] = []
    how_to_restore: str | None = None
    evidence: Evidence | None = None
    growth: Growth | None = None
    approved_by: str | None = None
    spent: Spent | None = None

    @property
    def unproven(self) -> bool:
        return self.evidence is not None and self.evidence.verdict != "better"

    @property
    def with_loss(self) -> str:
        """The end of a headline."""
        return f", with {lost}" if (lost := loss(self.evidence)) else ""

    def text(self) -> str:
        """For people: the verdict comes first, and the statistics last."""
        if not (evidence := self.evidence):
            return self.terse_text()
        said = plain(evidence)
        verdict = [f"{evidence.verdict.capitalize()}. {said.meaning}", said.headline, said.detail]
        verdict += [evidence.judge.text()] if evidence.judge else []
        if evidence.judge and evidence.judge.standing != "good" and not evidence.judge.spot.judged and evidence.won:
            verdict += [f"To compare a few of the trial's answers yourself, run `strop spot-check {self.agent}`."]
        verdict += [f"It was approved by {self.approved_by}."] if self.approved_by else []
        strata = {"complaints": evidence.complaints, "ordinary cases": evidence.ordinary}
        statistics = [
            f"On {name}, the score went from {tally.live:.1%} to {tally.proposal:.1%}: "
            f"it won {tally.won:,} and lost {tally.lost:,} of {tally.cases:,}."
            for name, tally in strata.items()
            if tally.cases
        ]
        if statistics:
            weights = f", with complaints as {evidence.complaint_share:.0%} of traffic" * (len(statistics) > 1)
            statistics += [f"Overall it moved by {evidence.gain * 100:+.1f} points{weights}.", chance(evidence)]
        return self._laid_out([*filter(None, verdict)], {"Statistics": statistics, "Measurements": self._growth()})

    def terse_text(self) -> str:
        """The API's `text`, which keeps the wording of 0.1.0 for programs that read it."""
        return self._laid_out([], {"Evidence": self._evidence()})

    def _laid_out(self, verdict: list[str], figures: dict[str, list[str]]) -> str:
        new = f"v{self.to_version}" if self.to_version else f"cycle {self.cycle}'s proposal"
        versions = f"v{self.from_version} -> {new}" if self.from_version else new
        title = f"{self.agent}: {versions}" + (" (unproven)" if self.unproven else "") + self.with_loss
        undo = [f"`strop rollback {self.agent}` restores v{self.from_version}."] if self.from_version else []
        sections = {
            "Verdict": verdict,
            "Trigger": [self.trigger],
            "Learned changes that are lost": [*filter(None, [self.how_to_restore]), *map(Lost.text, self.lost)],
            "Problems found": [line for cause in self.problems for line in _problem(cause)],
            "Changes": [f"{e.file}:{e.line} (+{e.added} -{e.removed}): {e.reason}" for e in self.edits],
            **figures,
            "Notes": self.notes,
            "To roll back": undo if self.to_version else [],
        }
        parts = [f"{name}\n" + "\n".join(f"  {line}" for line in lines) for name, lines in sections.items() if lines]
        return "\n\n".join([title, *parts])

    def _evidence(self) -> list[str]:
        if not (evidence := self.evidence):
            return ["None: the owner's own edits face no gate."] if self.from_version else []
        lines = [f"{evidence.verdict}: {reason_with_loss(evidence)}"]
        strata = {"complaints": evidence.complaints, "ordinary cases": evidence.ordinary}
        lines += [_tally(name, tally) for name, tally in strata.items() if tally.cases]
        lines.append(
            f"gain {evidence.gain * 100:+.1f} points, with complaints as {evidence.complaint_share:.0%} of traffic; "
            f"wealth {evidence.wealth:.3g}, where {evidence.needed:.3g} is proof"
        )
        lines += [evidence.judge.text()] if evidence.judge else []
        return lines + self._growth() + ([f"approved by {self.approved_by}"] if self.approved_by else [])

    def _growth(self) -> list[str]:
        if not (growth := self.growth):
            return []
        lines = [
            f"output {growth.live_characters:,.0f} -> {growth.proposal_characters:,.0f} characters"
            f"{_change(growth.live_characters, growth.proposal_characters)}; "
            f"time {growth.live_seconds * 1000:,.1f} -> {growth.proposal_seconds * 1000:,.1f} ms a run"
        ]
        if growth.live_tokens or growth.proposal_tokens:
            lines.append(f"tokens {growth.live_tokens:,.0f} -> {growth.proposal_tokens:,.0f} a run")
        return lines + [f"{name} {old:.4g} -> {new:.4g}" for name, (old, new) in growth.metrics.items()]


def _problem(cause: Cause) -> list[str]:
    cited = cause.evidence and f"{cause.evidence} (cases {', '.join(name[:8] for name in cause.cases)})"
    details = {"where": cause.where, "assumes": cause.assumption, "evidence": cited}
    return [f"{cause.severity}: {cause.summary}", *(f"  {name}: {text}" for name, text in details.items() if text)]


def _tally(name: str, tally: Tally) -> str:
    scores = f"{tally.live:.1%} -> {tally.proposal:.1%}"
    return f"{name}: score {scores}; won {tally.won}, lost {tally.lost} of {tally.cases}"


def _change(before: float, after: float) -> str:
    return f" ({after / before - 1:+.0%})" if before else ""


def edits(patch: list[Change], reasons: dict[str, str], otherwise: str) -> list[Edit]:
    """Each change as file and line. A file's many further changes are summed up in one."""
    listed = []
    for change in patch:
        reason = reasons.get(change.path, otherwise)
        hunks = [] if change.binary else change.hunks
        shown, rest = hunks[:MOST_EDITS_PER_FILE], hunks[MOST_EDITS_PER_FILE:]
        for group in [[hunk] for hunk in shown] + ([rest] if rest or not shown else []):
            listed.append(
                Edit(
                    file=change.path,
                    line=group[0].line if group else 1,
                    added=sum(len(hunk.added) for hunk in group),
                    removed=sum(len(hunk.removed) for hunk in group),
                    reason=reason if len(group) < 2 else f"{counted(len(group), 'more place')} from here on",
                )
            )
    return listed


class Notice(BaseModel):
    type: Literal["version.announced", "approval.requested", "version.reverted", "problem.returned"]
    ref: m.Ref
    headline: str  # Strop's own words only
    details: str
    more: str  # the command that shows it all
    version: int | None = None
    cycle: int | None = None
    snapshot: str | None = None
    problem: int | None = None

    @property
    def text(self) -> str:
        return f"{self.headline}\n\n{self.details}"


def of_publication(publication: m.Publication, report: Report, *, to_git: bool) -> Notice:
    ref, version, cycle = publication.ref, publication.version, report.cycle
    news = f"cycle {cycle}'s proposal is going to git" if to_git else f"v{version} is going live"
    return Notice(
        type="version.announced",
        ref=ref,
        headline=f"{_name(ref)}: {news}{report.with_loss}",
        details=report.text(),
        more=f"strop report {ref.agent} " + (f"--cycle {cycle}" if cycle else f"--version {version}"),
        version=None if to_git else version,
        cycle=cycle,
        snapshot=publication.snapshot,
    )


def of_request(ref: m.Ref, proposal: m.Proposal, why: str, report: Report) -> Notice:
    """What to do comes first, where clipping cannot reach it."""
    choice = f"Run `strop approve {ref.agent} --hash {proposal.snapshot[:12]}` or `strop reject {ref.agent}`."
    return Notice(
        type="approval.requested",
        ref=ref,
        headline=f"{_name(ref)}: cycle {proposal.cycle}'s proposal ({proposal.judgement.verdict}) needs approval"
        + report.with_loss,
        details=f"{choice} It waits since {why}.\n\n{report.text()}",
        more=f"strop report {ref.agent} --cycle {proposal.cycle}",
        cycle=proposal.cycle,
        snapshot=proposal.snapshot,
    )


def of_revert(revert: m.Revert) -> Notice:
    return Notice(
        type="version.reverted",
        ref=revert.ref,
        headline=f"{_name(revert.ref)}: v{revert.version} is reverted, and v{revert.to} is live again",
        details=revert.reason,
        more=f"strop log {revert.ref.agent}",
        version=revert.version,
    )


def of_return(ref: m.Ref, problem: int, summary: str, version: int) -> Notice:
    more = f"strop problems {ref.agent} {problem}"
    return Notice(
        type="problem.returned",
        ref=ref,
        headline=f"{_name(ref)}: problem {problem} has come back in v{version}",
        details=f"{summary}\n\nSee `{more}`.",
        more=more,
        version=version,
        problem=problem,
    )


def _name(ref: m.Ref) -> str:
    return ref.agent if ref.workspace == "default" else f"{ref.workspace}/{ref.agent}"


def for_slack(notice: Notice) -> bytes:
    def escaped(text: str) -> str:
        return _defused(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    text = escaped(_clipped(notice, lambda text: _units(escaped(text)) <= SLACK_CHARACTERS))
    block = {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
    return _encoded(
        {"text": notice.headline, "blocks": [block], "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
    )


def for_discord(notice: Notice) -> bytes:
    def fenced(text: str) -> str:
        return "```\n" + _defused(text).replace("`", "'") + "\n```"

    content = fenced(_clipped(notice, lambda text: _units(fenced(text)) <= DISCORD_CHARACTERS))
    return _encoded({"content": content, "allowed_mentions": {"parse": []}, "flags": _DISCORD_NO_PREVIEWS})


def for_webhook(notice: Notice, at: datetime) -> bytes:
    """A program reads this one, so the text is as it was written."""

    def body(text: str) -> bytes:
        data = notice.ref.model_dump() | notice.model_dump(include={"version", "cycle", "snapshot"}) | {"text": text}
        data |= {"problem": notice.problem} if notice.problem else {}
        return _encoded({"type": notice.type, "timestamp": at.isoformat(), "data": data})

    return body(_clipped(notice, lambda text: len(body(text)) <= WEBHOOK_BYTES))


def signing_keys(secret: str) -> list[bytes]:
    """`whsec_` and base64, as Standard Webhooks writes one, or else plain text. Raises ValueError.

    That standard's libraries decode a secret that has no prefix too, so plain text also gives the key that they use.
    """
    encoded = secret.removeprefix("whsec_")
    key = secret.encode() if encoded == secret else base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    if len(key) < SHORTEST_SECRET:
        raise ValueError("too short")
    with suppress(ValueError):
        if encoded == secret and len(decoded := base64.b64decode(secret + "==")) >= SHORTEST_DECODED:
            return [key, decoded]
    return [key]


def signed(keys: list[bytes], name: str, timestamp: int, body: bytes) -> dict[str, str]:
    digests = (hmac.digest(key, f"{name}.{timestamp}.".encode() + body, "sha256") for key in keys)
    signatures = " ".join(f"v1,{base64.b64encode(each).decode()}" for each in digests)
    return {"webhook-id": name, "webhook-timestamp": str(timestamp), "webhook-signature": signatures}


def _defused(text: str) -> str:
    return _UNSEEN.sub("", text).replace("@", f"@{_GAP}").replace("://", f":{_GAP}//")


def _units(text: str) -> int:
    """The services do not say what a character is, so this takes the largest count: UTF-16's."""
    return len(text.encode("utf-16-le")) // 2


def _clipped(notice: Notice, fits: Callable[[str], bool]) -> str:
    """Cut before escaping, so that no escape is cut in half."""
    text: str = storable(notice.text[: WEBHOOK_BYTES + 1])
    if fits(text):
        return text
    pointer = f"…\n\nThe rest: {notice.more}"
    low, high = 0, len(text)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(text[:middle] + pointer) else (low, middle - 1)
    return text[:low] + pointer


def _encoded(value: Json) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
