"""A cycle in plain words: how it ended, and what its verdict means."""

import math
from dataclasses import dataclass

from strop.core.trial.gate import Evidence, score_line
from strop.core.values import Json, counted

_MEANINGS = {
    "better": "The proposal is proven better than the version that it would replace.",
    "worse": "The proposal does harm, so it cannot go out.",
    "unsure": "The proposal is proven neither better nor worse.",
}


@dataclass(frozen=True)
class Ending:
    label: str
    tone: str  # good, bad, warn, info or none
    headline: str
    detail: str = ""


@dataclass(frozen=True)
class Plain:
    headline: str
    meaning: str
    detail: str


def sentence(text: str) -> str:
    """A reason as a sentence. A first word that may be the name of a file or a key keeps its case."""
    text = text.strip()
    first = text.partition(" ")[0].rstrip(",:")
    text = text[0].upper() + text[1:] if first.isalpha() else text
    return text + "." if text and text[-1] not in ".?!…" and "\n" not in text else text


def ending(cycle: dict[str, Json], *, paused: bool = False) -> Ending:
    """Takes a row of the list of cycles."""
    reason, version, verdict = cycle["reason"], cycle["version"], cycle["verdict"]
    why = sentence(reason)
    match cycle["state"]:
        case "queued" if paused:
            return Ending("queued", "info", "Waiting for its turn", "It starts when the agent is resumed.")
        case "queued":
            return Ending("queued", "info", "Waiting for its turn", "An agent runs one cycle at a time.")
        case "running":
            return Ending("running", "info", "Running now", sentence(cycle["step"] or "starting"))
        case "waiting" if cycle["approved_by"]:
            return Ending("approved", "good", f"Approved by {cycle['approved_by']}, and waiting to go out")
        case "waiting":
            return Ending("waiting", "warn", "Its proposal is waiting", why)
        case "published" if cycle["revert_reason"] is not None:
            return Ending("reverted", "bad", f"Published as v{version}, and reverted", sentence(cycle["revert_reason"]))
        case "published" if cycle.get("share"):
            headline = f"On {cycle['share']}% of traffic as v{version}"
            return Ending("rolling out", "info", headline + ", unproven" * (verdict != "better"), why)
        case "published":
            return Ending("published", "good", f"Published as v{version}" + ", unproven" * (verdict != "better"), why)
        case "handed_over":
            return Ending("handed to git", "good", "Handed to git", "It goes live when its merge is registered.")
        case "failed":
            return Ending("failed", "bad", "Failed, and changed nothing", why)
        case "cancelled":
            return Ending("cancelled", "", "Cancelled, and changed nothing", why)
    if verdict == "worse":
        return Ending("stopped", "bad", "Stopped at the gate", why)
    if verdict and reason.startswith("rejected by "):
        return Ending("rejected", "bad", "Its proposal was rejected", why)
    if verdict:
        return Ending("dropped", "", "Its proposal was dropped", why)
    if reason.startswith("refused: "):
        return Ending("refused", "bad", "A guard refused the patch", sentence(reason.removeprefix("refused: ")))
    return Ending("no change", "", "Ended with no proposal", why)


def loss(evidence: Evidence | None) -> str | None:
    """Counts of cases won and lost leave out their weights, so they can read as a gain where the score has fallen."""
    if not evidence or evidence.broken_critical or (points := round(-evidence.gain * 100, 6)) <= 0:
        return None
    return f"a net loss of {points:.1f} points" if points >= 0.1 else "a net loss of under 0.1 points"


def reason_with_loss(evidence: Evidence) -> str:
    return _loss_first(evidence, evidence.reason)


def _loss_first(evidence: Evidence, text: str) -> str:
    return f"{lost}, weighted to traffic: {text}" if (lost := loss(evidence)) else text


def plain(evidence: Evidence, *, told: bool = False) -> Plain:
    """Any loss and the counts first, and then whatever else the gate gave as its reason."""
    meaning = _MEANINGS[evidence.verdict]
    if told and evidence.verdict == "unsure":
        meaning = "It goes out on the owner's word."
    if not (evidence.complaints.cases or evidence.ordinary.cases) or evidence.broken_critical or evidence.brings_back:
        return Plain(sentence(evidence.reason), meaning, "")
    counts = score_line(evidence.complaints, evidence.ordinary)
    rest = evidence.reason.replace(f"{counts}; ", "").replace(counts, "").strip("; ")
    if more := evidence.more_cases:
        rest = rest.replace(f"{more:,} more would settle", f"{counted(more, 'more case')} would settle")
    if loss(evidence) and evidence.won >= evidence.lost:
        meaning += " The cases that it lost weigh more than those that it won."
    return Plain(sentence(_loss_first(evidence, counts)), meaning, sentence(rest))


def chance(evidence: Evidence) -> str:
    """The gate's statistic as a probability. It is an upper bound, however often the gate looked."""
    worse = evidence.wealth_against > max(evidence.wealth, 1)
    claim = "does no harm would look this bad" if worse else "does not help would look this good"
    odds = evidence.wealth_against if worse else evidence.wealth
    if odds < 2:
        return "A result like this could easily be chance."
    often = "less than 0.1%" if odds > 1_000 else f"at most {math.ceil(1_000 / odds) / 10:g}%"
    return f"A change that {claim} {often} of the time. Proof takes {100 / evidence.needed:.3g}% or less."


def approval_at_stake(cycle: int, approved_by: str) -> str:
    """For a person who sends a proposal of their own while an approved one waits."""
    return (
        f"Cycle {cycle}'s proposal was approved by {approved_by}, and that approval does not carry over. "
        "Unless a guard or the gate stops yours, it takes that proposal's place, and may need approval again."
    )
