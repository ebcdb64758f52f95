"""How a trial went, kept for people to read: the wealth after each case, and the cases that made a difference."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Literal

from pydantic import BaseModel

from strop.core.feedback.cases import Case
from strop.core.feedback.conversations import last_words
from strop.core.trial.gate import STAKES, Pair, Strata, bets_on, log_mean
from strop.core.trial.scoring import Scored
from strop.core.values import Json, as_text, clip

MOST_POINTS = 300
LONGEST_TEXT = 2_000

# `won` and `lost` are the unseen cases that the verdict counts. `broken` are critical cases, from either side.
Group = Literal["broken", "lost", "won", "studied"]


class Met(BaseModel):
    """The cases that a proposal's trials have met so far, in the order in which they met them."""

    KEY: ClassVar[str] = "Met"

    cases: list[str] = []

    def in_order(self, pairs: Iterable[Pair]) -> list[Pair]:
        places = {name: place for place, name in enumerate(self.cases)}
        return sorted(pairs, key=lambda pair: places.get(pair.case, len(places)))


class Course(BaseModel):
    KEY: ClassVar[str] = "Course"

    points: list[tuple[int, float, float]]  # cases so far, and the logarithms of the wealth for and against
    needed: float
    resumed_at: int | None = None  # how many of the cases had been met before the latest trial

    @classmethod
    def of(cls, pairs: Sequence[Pair], pool: Strata, alpha: float, earlier: Met) -> "Course":
        """Every case has the weight that it has now, so the last point is the verdict's own wealth."""
        unseen = [pair for pair in pairs if pair.held_out]
        weights = pool.as_played(unseen).weights()
        scored = [pair for pair in unseen if pair.scored]
        bets = bets_on(scored)
        every = math.ceil(len(bets) / MOST_POINTS)
        up, down = [0.0] * len(STAKES), [0.0] * len(STAKES)
        points, met = [(0, 0.0, 0.0)], 0
        for count, bet in enumerate(bets, 1):
            met += bet.met
            for place, stake in enumerate(STAKES):
                up[place] += math.log1p(stake * (weights[bet.complaint] * bet.gain))
                down[place] += math.log1p(stake * (weights[bet.complaint] * bet.harm))
            if count % every == 0 or count == len(bets):
                points.append((met, log_mean(up), log_mean(down)))
        known = len({pair.case for pair in scored}.intersection(earlier.cases))
        return cls(points=points, needed=1 / alpha, resumed_at=known if 0 < known < len(scored) else None)


class ScoredAnswer(BaseModel):
    output: str | None
    error: str | None
    score: float | None


class Difference(BaseModel):
    """One case and both answers to it. Long texts are clipped, and a long conversation to its last request."""

    group: Group
    place: int  # in its group, from 1
    case: str
    input: str | None
    expected: str | None
    live: ScoredAnswer
    proposal: ScoredAnswer
    complaint: bool
    critical: bool
    unrated: bool


def differences(
    pairs: Sequence[Pair], cases: Mapping[str, Case], live: Mapping[str, Scored], proposal: Mapping[str, Scored]
) -> list[Difference]:
    groups: dict[Group, list[Pair]] = {
        "broken": [pair for pair in pairs if pair.breaks],
        "lost": [pair for pair in pairs if pair.held_out and pair.gain < 0],
        "won": [pair for pair in pairs if pair.held_out and pair.gain > 0],
        "studied": [pair for pair in pairs if not pair.held_out and pair.gain and not pair.breaks],
    }
    return [
        Difference(
            group=group,
            place=place,
            case=pair.case,
            input=_asked((case := cases[pair.case]).input),
            expected=_text(case.expected),
            live=_answer(live[case.score_key], pair.live),
            proposal=_answer(proposal[case.score_key], pair.proposal),
            complaint=case.complaint,
            critical=case.critical,
            unrated=case.unrated,
        )
        for group, members in groups.items()
        for place, pair in enumerate(members, 1)
    ]


def _answer(run: Scored, score: float | None) -> ScoredAnswer:
    return ScoredAnswer(output=_text(run.output), error=_text(run.error or run.scorer_error), score=score)


def _asked(value: Json) -> str | None:
    return _text(last_words(value, "user") if len(as_text(value)) > LONGEST_TEXT else value)


def _text(value: Json) -> str | None:
    return None if value is None else clip(value, LONGEST_TEXT)
