"""What two runs of one case may count for, and when a critical case is broken and not merely flaky."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from strop.core.agent.manifest import Manifest
from strop.core.feedback.cases import Case
from strop.core.feedback.items import PASS_MARK
from strop.core.trial import replay_gaps
from strop.core.trial.actions import fits, unmatched
from strop.core.trial.gate import Pair
from strop.core.trial.scoring import Scored
from strop.core.trial.text import same
from strop.core.values import Json, counted

LEAD = 5  # how many more draws the live version must pass than the proposal
LEAD_IF_IT_CAN_PASS = 7
LEAST_TO_CLEAR = 5
MOST_DRAWS = 20


def paired(case: Case, live: Scored, proposal: Scored, *, held_out: bool) -> Pair:
    before, after, presumed = _scores(case, live, proposal)
    pair = Pair(case.id, before, after, case.complaint, case.critical, held_out, presumed=presumed)
    if case.unrated and live.error and not (live.unrecorded or proposal.error or proposal.unrecorded):
        # The proposal's crashes on such cases are losses, so the live version's must offset them, or chance is harm.
        return replace(pair, live=0.0, proposal=1.0, presumed=False, proves_gain=False)
    return pair


def _scores(case: Case, live: Scored, proposal: Scored) -> tuple[float | None, float | None, bool]:
    if live.unrecorded:
        return None, None, True
    if live.score is None:
        return None, proposal.score, False
    after, presumed = proposal.score, False
    if proposal.unrecorded:
        after = min(proposal.score_anyway or 0.0, live.score)
        presumed = True  # the loss may be for want of the result
    if not case.unrated or after is None:
        return live.score, after, presumed
    alike = same(live.output, proposal.output) and not changed_tools(live.attempts, proposal.attempts)
    if after >= PASS_MARK or (alike and not live.error and not proposal.error):
        return 1.0, 1.0, True
    if live.score < PASS_MARK and not (proposal.error and not live.error):
        return None, None, True  # The live version does not repeat itself here, so a change means nothing.
    return 1.0, 0.0, bool(proposal.unrecorded) or not proposal.error


def as_counted(pair: Pair, live: Scored, proposal: Scored) -> tuple[Scored, Scored]:
    """The runs with their pair's scores. One that a missing recording cut short must not win by being cheap."""
    return replace(live, score=pair.live), replace(live if proposal.unrecorded else proposal, score=pair.proposal)


def changed_tools(before: Sequence[Json], after: Sequence[Json]) -> list[str]:
    """The tools that two runs attempted differently."""
    return sorted({attempt["name"] for left in unmatched(before, after, operator.eq) for attempt in left})


def _met(
    cases: Sequence[Case], live: Mapping[str, Scored], proposal: Mapping[str, Scored]
) -> list[tuple[Case, Scored, Scored]]:
    return [(case, live[key], proposal[key]) for case in cases if (key := case.score_key) in live and key in proposal]


def caveats(cases: Sequence[Case], live: Mapping[str, Scored], proposal: Mapping[str, Scored]) -> str:
    """What to add to a verdict's reason."""
    both = _met(cases, live, proposal)
    notes, cut = [], []
    for who, scores, effect in (("the proposal", proposal, "never won"), ("the live version", live, "left out")):
        runs = [run for case, *_ in both if (run := scores[case.score_key]).unrecorded]
        if runs:
            cut += runs
            names = replay_gaps.tools_of(runs)
            notes.append(f"{who} called {names} with no recording in {counted(len(runs), 'case')}, {effect}")
    if changed := sum(row[0].unrated and row[0].labelled and _scores(*row)[:2] == (1, 0) for row in both):
        notes.append(f"it changes {counted(changed, 'answer')} that nobody rated, which may be fixes but count as lost")
    return "".join(f"; {note}" for note in notes) + (f". {replay_gaps.advice(cut)}" if cut else "")


def concerns(
    manifest: Manifest, cases: Sequence[Case], live: Mapping[str, Scored], proposal: Mapping[str, Scored]
) -> list[str]:
    """A person has to see a new kind of action, and any change of action that the scorer was blind to."""
    used = [{each["name"] for run in side.values() for each in run.attempts} for side in (live, proposal)]
    new = used[1] - used[0]
    found = [f"it calls {name}, which has side effects and which the live version never called" for name in sorted(new)]
    if not manifest.scorer_file:
        free = Counter(name for met in _met(cases, live, proposal) for name in _ruled_out_for_free(*met) - new)
        found += [
            f"it calls {name}, which has side effects, in {counted(count, 'case')} whose lists rule that out"
            for name, count in sorted(free.items())
        ]
    if manifest.scorer == "judge":
        return found
    weighed = {name for run in proposal.values() for name in run.weighed}
    unchecked = Counter(
        name for met in _met(cases, live, proposal) for name in _unchecked(manifest, *met, weighed) - new
    )
    return found + [
        f"it changes its calls of {name}, which has side effects, in {counted(count, 'case')} where nothing checks them"
        for name, count in sorted(unchecked.items())
    ]


def _ruled_out_for_free(case: Case, live: Scored, proposal: Scored) -> set[str]:
    """A score of 0 is no loss where the live version has 0 too, or no score, so the verdict misses this harm."""
    if live.score:
        return set()
    listed, added = case.actions, unmatched(live.attempts, proposal.attempts, operator.eq)[1]
    usual = {each["name"] for each in (*live.attempts, *(listed.expected or ()))}
    return {
        attempt["name"]
        for attempt in added
        if listed.forbids(attempt) or (listed.expected is not None and attempt["name"] not in usual)
    }


def _unchecked(manifest: Manifest, case: Case, live: Scored, proposal: Scored, weighed: set[str]) -> set[str]:
    listed, fault = case.actions, case.actions.fault(proposal.attempts)
    if (fault and not manifest.scorer_file) or (listed.expected is not None and not fault):
        return set()  # it has been scored 0, or it is just what the case asks for
    dropped, added = unmatched(live.attempts, proposal.attempts, operator.eq)
    if not case.complaint:  # the owner wrote these calls, or production made them and nobody objected
        unknown = unmatched(case.tool_calls, proposal.attempts, fits)[1]
        added = [attempt for attempt in added if attempt in unknown]
    if proposal.error or proposal.unrecorded:  # it never got that far, and the case cannot be a win
        dropped = []
    names = {attempt["name"] for attempt in (*added, *(each for each in dropped if not listed.forbids(each)))}
    return names if fault else names - weighed


def is_broken(case: Case, draws: Sequence[tuple[Scored, Scored]]) -> bool | None:
    """From the live version's and the proposal's runs so far. None asks for one more of each.

    A case that both fail is repeated too, since it may be the live version's draw that was unlucky. Only the very same
    crash, such as a hang, is not paid for again.
    """
    pairs = [paired(case, live, proposal, held_out=False) for live, proposal in draws]
    live, proposal = draws[0]
    if _passes(pairs[0].proposal) or live.unrecorded or (live.error and live.error == proposal.error):
        return False
    lead = sum(_passes(pair.live) - _passes(pair.proposal) for pair in pairs)
    can_pass = any(_passes(pair.proposal) for pair in pairs)
    needed = LEAD_IF_IT_CAN_PASS if can_pass else LEAD
    if lead >= needed:
        return True
    out_of_reach = lead + MOST_DRAWS - len(draws) < needed
    level = lead <= (1 if can_pass else 0)
    return False if out_of_reach or (level and len(draws) >= LEAST_TO_CLEAR) else None


def _passes(score: float | None) -> bool:
    return score is not None and score >= PASS_MARK
