"""The gate: is a proposal better than the live version?

Both versions run the same held-out cases. D is the proposal's score minus the live version's, and w
weighs a case by how much real traffic it stands for. This is a test by betting: from 1, staking a share b
on each case gives the product of (1 + b w D), the wealth. If the proposal is no better, the chance that
it ever reaches 1/alpha is at most alpha, so the gate may look after every case and stop when sure.
The wealth is averaged over a few stakes, and mirrored to test for `worse`.

Cases that are not independent share a unit, and there is one bet on their mean.

A trial that is taken up again keeps every result, and runs only the cases that it has not met.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import BaseModel

from strop.core.feedback.cases import Case
from strop.core.feedback.items import PASS_MARK
from strop.core.trial.judge_record import JudgeRecord
from strop.core.values import counted

Verdict = Literal["better", "worse", "unsure"]

STAKES = (0.2, 0.45, 0.7, 0.95)
LEAST_ORDINARY = 30
RARE_COMPLAINTS = 0.03
ORDINARY_IF_TRAFFIC_UNKNOWN = 150
MOST_UNSCORED = 0.1
FIRST_LOOK = 16
MOST_BETWEEN_LOOKS = 256
LEAST_BEFORE_GIVING_UP = 150
HOPE = 1.5  # how many standard errors better than so far the remaining cases may turn out


@dataclass(frozen=True)
class Unit:
    """A case's place among those that count as one."""

    name: str
    size: int = 1  # its cases, met or not
    studied: bool = False  # a near-duplicate of this case is on the study side, so a patch may have memorised it


@dataclass(frozen=True)
class Pair:
    """One case on both versions. A score of None is a scorer error."""

    case: str
    live: float | None
    proposal: float | None
    complaint: bool = False
    critical: bool = False
    held_out: bool = True  # a study case can block a proposal or show a fix, but is no evidence of gain
    presumed: bool = False  # nobody saw which answer is right: a loss stands in the way of `better`, but proves no harm
    unit: Unit | None = None  # None if it stands alone
    proves_gain: bool = True  # if not, a win only offsets losses in the test for `worse`
    broken: bool | None = None  # what the repeats of a critical case showed

    @property
    def scored(self) -> bool:
        return self.live is not None and self.proposal is not None

    @property
    def gain(self) -> float:
        return 0.0 if self.live is None or self.proposal is None else self.proposal - self.live

    @property
    def breaks(self) -> bool:
        if self.broken is not None:
            return self.broken
        passed = self.live is not None and self.live >= PASS_MARK
        return self.critical and passed and (self.proposal is None or self.proposal < PASS_MARK)


def by_unit(pairs: Iterable[Pair]) -> list[list[Pair]]:
    units: dict[object, list[Pair]] = defaultdict(list)
    for place, pair in enumerate(pairs):
        units[(pair.unit.name, pair.complaint) if pair.unit else place].append(pair)
    return list(units.values())


@dataclass(frozen=True)
class Bet:
    """One unit's scored pairs: their mean gain, as the tests for `better` and for `worse` count it."""

    complaint: bool
    gain: float
    harm: float
    met: int
    size: int

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Bet":
        gain = harm = 0.0
        for pair in pairs:
            gain += pair.gain if pair.proves_gain and not (pair.unit and pair.unit.studied) else min(pair.gain, 0)
            harm -= 0 if pair.presumed else pair.gain
        first, met = pairs[0], len(pairs)
        return cls(first.complaint, gain / met, harm / met, met, first.unit.size if first.unit else 1)


def bets_on(pairs: Iterable[Pair]) -> list[Bet]:
    return [Bet.of(unit) for unit in by_unit(pair for pair in pairs if pair.held_out and pair.scored)]


@dataclass(frozen=True)
class Strata:
    """The units that a trial draws from, and the traffic that they came out of."""

    complaints: float
    ordinary: float
    failed_traffic: float = 0
    other_traffic: float = 0

    @classmethod
    def of(cls, cases: Sequence[Case], traffic: tuple[float, float]) -> "Strata":
        complaints = sum(case.complaint for case in cases)
        return cls(complaints, len(cases) - complaints, *traffic)

    @property
    def traffic_known(self) -> bool:
        """Complaints alone do not tell how common they are."""
        return self.other_traffic >= LEAST_ORDINARY

    @property
    def complaint_share(self) -> float:
        if not self.complaints or not self.ordinary:
            return float(bool(self.complaints))
        if self.traffic_known:
            return max(self.failed_traffic, 1) / (max(self.failed_traffic, 1) + self.other_traffic)
        return self.complaints / (self.complaints + self.ordinary)

    def as_played(self, unseen: Sequence[Pair]) -> "Strata":
        """Ordinary cases that could not be played must not dilute the weight of those that were."""
        void = sum(all(p.presumed and not (p.scored or p.complaint) for p in unit) for unit in by_unit(unseen))
        return replace(self, ordinary=self.ordinary - void)

    def weights(self) -> dict[bool, float]:
        """The weight of a complaint (True) and of an ordinary case (False)."""
        complaint = self.complaint_share / max(self.complaints, 1)
        ordinary = (1 - self.complaint_share) / max(self.ordinary, 1)
        return {True: complaint / max(complaint, ordinary), False: ordinary / max(complaint, ordinary)}


class Tally(BaseModel):
    cases: int = 0
    won: int = 0
    lost: int = 0
    live: float = 0.0
    proposal: float = 0.0

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Tally":
        count = max(len(pairs), 1)
        return cls(
            cases=len(pairs),
            won=sum(pair.gain > 0 for pair in pairs),
            lost=sum(pair.gain < 0 for pair in pairs),
            live=sum(pair.live or 0 for pair in pairs) / count,
            proposal=sum(pair.proposal or 0 for pair in pairs) / count,
        )

    @property
    def gain(self) -> float:
        return self.proposal - self.live


class Evidence(BaseModel):
    KEY: ClassVar[str] = "Evidence"

    verdict: Verdict
    reason: str
    complaints: Tally
    ordinary: Tally
    complaint_share: float
    gain: float  # in score, weighted to traffic
    wealth: float
    wealth_against: float
    needed: float
    clean: bool = False
    complaints_fixed: int = 0  # study cases too
    more_cases: int | None = None
    broken_critical: list[str] = []
    brings_back: int | None = None  # the fixed problem whose regression cases it breaks
    scorer_errors: int = 0
    judge: JudgeRecord | None = None  # if the verdict rests on the judge

    @property
    def won(self) -> int:
        return self.complaints.won + self.ordinary.won

    @property
    def lost(self) -> int:
        return self.complaints.lost + self.ordinary.lost


def score_line(complaints: Tally, ordinary: Tally) -> str:
    won, lost = complaints.won + ordinary.won, complaints.lost + ordinary.lost
    return f"won {won:,}, lost {lost:,} of {counted(complaints.cases + ordinary.cases, 'unseen case')}"


def log_wealth(gains: Iterable[float]) -> float:
    return _log_wealth(Counter(gains))


def _log_wealth(counts: Mapping[float, float]) -> float:
    return log_mean([sum(count * math.log1p(stake * gain) for gain, count in counts.items()) for stake in STAKES])


def log_mean(logs: Sequence[float]) -> float:
    top = max(logs)
    return top + math.log(sum(math.exp(log - top) for log in logs) / len(logs))


def weigh(pairs: Sequence[Pair], strata: Strata, alpha: float) -> Evidence:
    """The verdict on the pairs run so far. Only `unsure` can be changed by more of them."""
    unseen = [pair for pair in pairs if pair.held_out]
    scored = [pair for pair in unseen if pair.scored]
    strata = strata.as_played(unseen)
    weights = strata.weights()
    bets = bets_on(scored)
    gains = [weights[bet.complaint] * bet.gain for bet in bets]
    ordinary_units = sum(not bet.complaint for bet in bets)
    complaints = Tally.of([pair for pair in scored if pair.complaint])
    ordinary = Tally.of([pair for pair in scored if not pair.complaint])
    bar, up = -math.log(alpha), log_wealth(gains)
    down = log_wealth(weights[bet.complaint] * bet.harm for bet in bets)
    share = strata.complaint_share
    broken = [pair.case for pair in pairs if pair.breaks]
    hidden = sum(pair.live is not None and pair.proposal is None for pair in unseen)

    verdict: Verdict = "unsure"
    more = None
    reason = _what_was_seen(scored, len(bets), complaints, ordinary)
    if broken:
        verdict, reason = (
            "worse",
            f"it breaks {counted(len(broken), 'critical case')} that the live version passes",
        )
    elif down >= bar:
        verdict = "worse"
    elif hidden > MOST_UNSCORED * len(scored):
        reason += "; the scorer failed on too many of the proposal's answers to tell"
    elif up < bar:
        more = _cases_to_settle(gains, bar, up, down)
        reason += f"; about {more:,} more would settle it" if more else "; no difference shows so far"
        reason = reason if pairs else "there is no held-out case that can be scored yet"
    elif doubt := _doubt(bets, strata, ordinary, bar):
        more = max(LEAST_ORDINARY - ordinary_units, 0) or None
        reason += f"; {doubt}"
    else:
        verdict = "better"
    fixes = sum(pair.complaint and pair.gain > 0 for pair in pairs)
    errors = sum(not pair.scored and not pair.presumed for pair in pairs)
    return Evidence(
        verdict=verdict,
        reason=reason + (f" ({counted(errors, 'scorer error')} left out)" if errors else ""),
        complaints=complaints,
        ordinary=ordinary,
        complaint_share=share,
        gain=share * _mean_gain(bets, complaint=True) + (1 - share) * _mean_gain(bets, complaint=False),
        wealth=math.exp(min(up, 700)),
        wealth_against=math.exp(min(down, 700)),
        needed=1 / alpha,
        clean=fixes > 0 and ordinary_units >= LEAST_ORDINARY and not (ordinary.lost or hidden or broken),
        complaints_fixed=fixes,
        more_cases=more,
        broken_critical=broken,
        scorer_errors=errors,
    )


def _what_was_seen(scored: Sequence[Pair], units: int, complaints: Tally, ordinary: Tally) -> str:
    reason = score_line(complaints, ordinary)
    if units < len(scored):
        reason += f", which count as {units:,}, since some repeat a question or share a subject or conversation"
    if studied := sum(pair.gain > 0 for pair in scored if pair.unit and pair.unit.studied):
        reason += f"; {counted(studied, 'win is on a near-duplicate', 'wins are on near-duplicates')} of study cases"
    return reason


def next_look(evidence: Evidence, met: int, unmet: int, runs_left: int) -> int:
    """How many more pairs to run before the next look, or 0 to stop. Stopping early never adds a false verdict."""
    within_reach = min(unmet, runs_left // 2)
    if evidence.verdict != "unsure" or within_reach <= 0:
        return 0
    batch = min(max(met // 4, FIRST_LOOK), MOST_BETWEEN_LOOKS, within_reach)
    # A last batch always runs. A waiting proposal gets its cases a few at a time, and no few would settle it alone.
    if met >= LEAST_BEFORE_GIVING_UP and batch < within_reach and _hopeless(evidence, met, within_reach):
        return 0
    return batch


def _hopeless(evidence: Evidence, met: int, more: int) -> bool:
    """Whether `more` cases would settle nothing either way, even with luck."""
    if evidence.wealth >= evidence.needed:
        return False  # it only lacks ordinary cases
    if evidence.ordinary.cases < LEAST_ORDINARY and evidence.ordinary.cases * (1 + more / met) >= LEAST_ORDINARY:
        return False  # it could yet be called clean
    won, lost = evidence.won, evidence.lost
    # Counts say nothing of the size of wins, so a trial whose wealth is growing fast enough goes on regardless.
    if evidence.more_cases is not None and evidence.more_cases <= more:
        return False
    ahead = more / met
    luck = HOPE * math.sqrt((won + lost + 1) * ahead * (1 + ahead)) / 2
    for_it, against = max(won, lost) * (1 + ahead) + luck, max(min(won, lost) * (1 + ahead) - luck, 0)
    return _log_wealth({1.0: for_it, -1.0: against}) < math.log(evidence.needed)


def _mean_gain(bets: Sequence[Bet], *, complaint: bool) -> float:
    return fmean([bet.gain for bet in bets if bet.complaint == complaint] or [0])


def _doubt(bets: Sequence[Bet], strata: Strata, ordinary: Tally, bar: float) -> str | None:
    """Why wealth is not enough. Above all, nothing can get worse on cases that already fail."""
    usual, fixed, share = (
        [bet for bet in bets if not bet.complaint],
        _mean_gain(bets, complaint=True),
        strata.complaint_share,
    )
    if any(bet.size > 1 and bet.gain < 0 for bet in usual):  # a common question is one proof, but much of the traffic
        by_case = fmean([bet.gain for bet in usual], [bet.size for bet in usual])
        if share * fixed + (1 - share) * by_case <= 0:
            return "it loses on a question or a subject that is common enough to outweigh the gain"
    if log_wealth(bet.gain for bet in usual) >= bar:
        return None
    if len(usual) < LEAST_ORDINARY:
        return (
            f"complaints cannot show what it breaks, so it needs {LEAST_ORDINARY - len(usual)} more "
            "ordinary cases: add a suite, or rate good answers too"
        )
    if strata.traffic_known:
        return None
    if len(usual) < min(ORDINARY_IF_TRAFFIC_UNKNOWN, (1 - MOST_UNSCORED) * strata.ordinary):
        return "more ordinary cases have to be run"
    if RARE_COMPLAINTS * fixed + (1 - RARE_COMPLAINTS) * _mean_gain(bets, complaint=False) <= 0:
        return (
            f"it loses {ordinary.lost:,} of {ordinary.cases:,} ordinary cases, which outweighs the fixes if "
            "complaints are rare: send runs too, so that Strop knows how rare they are"
        )
    return None


def _cases_to_settle(gains: Sequence[float], bar: float, up: float, down: float) -> int | None:
    """How many more cases like these it would take, to two figures. None if they show no difference."""
    sign = 1 if sum(gains) > 0 else -1
    growth = max(sum(math.log1p(sign * stake * gain) for gain in gains) for stake in STAKES)
    if growth <= 0:
        return None
    cases = max((bar - (up if sign > 0 else down)) / growth * len(gains), 1)
    unit = 10 ** max(int(math.log10(cases)) - 1, 0)
    return int(math.ceil(cases / unit) * unit)
