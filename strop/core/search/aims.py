"""Choosing the failures that a patch is aimed at, and those that its proposer is shown."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from strop.core.feedback.items import PASS_MARK
from strop.core.search.moves import Study
from strop.core.search.state import SearchState, SimilarityIndex, Steps

FEW_FAILURES = 8
MOST_SHOWN = 60
SHOWN_SHARE = 2 / 3  # the other failures tell whether the patch generalises
SHOWN_SHARE_OF_ALL = 0.8  # when they are of all causes
FAILURES_PER_SHOWN = 48
MOST_CHECKED = 40
FEW_NEIGHBOURS = 6
SCOUTING_SHARE = 0.35
MOST_SCOUTED = 1000
SCOUTED_NEAR_A_CAUSE = 100
LIKELY_NEAR, LIKELY_ANYWHERE = 0.7, 0.5  # an expected score under this makes a case worth checking
NEED_POWER = 3


@dataclass(eq=False)
class Aim:
    suspects: list[str]  # cases whose failures may be shown
    near: list[str]  # cases that a patch may be screened on
    focused: bool  # whether `near` shares the cause, or is just everything
    misses: int = 0  # proposals that came to nothing
    broad: bool = False  # it has the failures of all causes


def find_aims(state: SearchState) -> Steps[list[Aim]]:
    """The diagnosed causes, gravest first; without a diagnosis, an aim for each key and one for cases with none."""
    by_key: dict[str | None, list[Study]] = defaultdict(list)
    by_cause: dict[int, list[Study]] = defaultdict(list)
    for case in state.start.study:
        by_key[case.key].append(case)
        if case.cause is not None:
            by_cause[case.cause].append(case)
    if by_cause:
        aims = [_diagnosed(state, by_cause[cause], by_key, state.texts, len(by_cause)) for cause in sorted(by_cause)]
        yield from _scout(state, [case for aim in aims for case in aim.near[:SCOUTED_NEAR_A_CAUSE]])
        return aims
    yield from _scout(state, state.scorable)
    aims = [_of(cases, focused=key is not None) for key, cases in by_key.items()]
    counts = {aim: len(likely_failures(state, aim, state.best)) for aim in aims}
    return sorted((aim for aim in aims if counts[aim]), key=lambda aim: -counts[aim])


def _of(cases: Sequence[Study], *, focused: bool) -> Aim:
    return Aim([case.id for case in cases], [case.id for case in cases if case.scorable], focused)


def _diagnosed(
    state: SearchState,
    failures: list[Study],
    by_key: dict[str | None, list[Study]],
    texts: SimilarityIndex,
    causes: int,
) -> Aim:
    keys = dict.fromkeys(case.key for case in failures if case.key is not None)
    others = [case for key in keys for case in by_key[key]]
    others += texts.similar([case for case in failures if case.key is None])
    others = [case for case in others if case.cause is None and case.scorable]
    if keys or len(others) >= FEW_NEIGHBOURS:
        return _of([*failures, *others], focused=True)
    # Neither keys nor text give it neighbours, so any case may be the one that tells. A failure that the diagnosis
    # has not placed is shown only where there is no other cause for it to belong to.
    rest = [case for case in state.start.study if case.cause is None and case.scorable]
    aim = _of([*failures, *rest], focused=False)
    return aim if causes == 1 and len(failures) > FEW_FAILURES else Aim(aim.suspects[: len(failures)], aim.near, False)


def together(state: SearchState, aims: Sequence[Aim]) -> Aim:
    """Every case that can be run is in it, since a rewrite may break any, and the next one should mend those."""
    suspects = dict.fromkeys([*(case for aim in aims for case in aim.suspects), *state.scorable])
    return Aim(list(suspects), state.scorable, focused=True, broad=True)


def _scout(state: SearchState, cases: list[str]) -> Steps[None]:
    """Find out which of these fail, if nobody knows."""
    unknown = state.shuffled(case for case in dict.fromkeys(cases) if case not in state.scores)
    most = min(math.ceil(state.runs * SCOUTING_SHARE), MOST_SCOUTED)
    state.learn((yield from state.run(state.best, unknown[:most])))


def likely_failures(state: SearchState, aim: Aim, parent: str) -> list[str]:
    """A case that was shown before is shown again if it still fails. It still earns no credit."""
    latest, memory, tried = state.latest.get(parent, {}), state.start.memory, state.fixes_tried[parent]

    bar = LIKELY_NEAR if aim.focused else LIKELY_ANYWHERE

    def likely(case: Study) -> bool:
        reported = bool(case.failed) or case.cause is not None
        if case.id in latest:
            return latest[case.id] < PASS_MARK
        if case.id in tried:
            return False
        if not case.scorable:  # nothing can tell whether the carried work has fixed it, so assume so
            return reported and not (memory.carried and case.id in memory.shown_carried)
        return (reported and not memory.carried) or state.expected.get(case.id, 1.0) < bar

    return [case for case in aim.suspects if likely(state.cases[case])]


def neediest(state: SearchState, aims: Sequence[Aim], parent: str) -> Aim | None:
    """Draw an aim, favouring those with the most failing traffic: a fix there outweighs its side effects."""
    needs = [sum(state.cases[case].weight for case in likely_failures(state, aim, parent)) for aim in aims]
    if not any(needs):
        return None
    if state.start.urgent and state.patches == state.start.patches and needs[0]:
        return aims[0]
    most = max(needs)
    return state.random.choices(aims, [(need / most) ** NEED_POWER for need in needs])[0]


def failures_to_show(state: SearchState, aim: Aim, parent: str, panel: Sequence[str] = ()) -> Steps[tuple[str, ...]]:
    """Cases that `parent` does fail.

    A proposer does better with more of them, but every one shown is lost to screening. So one whose patches mostly
    help is shown most, and one whose patches have to be sifted is shown few. Those on the panel come last.
    """
    likely, barred = state.shuffled(likely_failures(state, aim, parent)), state.shown[parent]
    if not state.trusts_proposer:
        wanted = min(1 + len(likely) // FAILURES_PER_SHOWN, FEW_FAILURES) if aim.focused else 1
        wanted = wanted if any(state.cases[case].scorable for case in likely) else FEW_FAILURES
    else:
        unshown = sum(case not in barred and state.cases[case].scorable for case in likely)
        share = SHOWN_SHARE_OF_ALL if aim.broad else SHOWN_SHARE
        wanted = min(max(len(likely) - unshown + int(unshown * share), FEW_FAILURES), MOST_SHOWN)
        likely.sort(key=lambda case: case not in barred)
    likely.sort(key=set(panel).__contains__)
    if not aim.focused and len(likely) > wanted > 1 and state.cases[likely[0]].text:
        # Nothing says which of them share a cause, so text is the best guess.
        alike = {case.id: place for place, case in enumerate(state.texts.similar([state.cases[likely[0]]]))}
        likely.sort(key=lambda case: alike.get(case, len(alike)))
    del likely[wanted + MOST_CHECKED :]
    found: list[str] = []
    while likely and len(found) < wanted:
        batch, likely = likely[: wanted - len(found)], likely[wanted - len(found) :]
        known = state.latest.setdefault(parent, {})
        unchecked = [case for case in batch if case not in known and state.cases[case].scorable]
        state.learn((yield from state.run(parent, unchecked)))
        # With no score to say otherwise, a likely failure is taken at its word.
        found += [case for case in batch if case not in known or state.fails(parent, case)]
    return tuple(found)
