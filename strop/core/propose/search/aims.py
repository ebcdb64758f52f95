"""What patches are aimed at: the failures of one cause, and the study cases near them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from strop.core.propose.search.ledger import Ledger, Steps
from strop.core.propose.search.moves import Study
from strop.core.propose.search.texts import Texts

MOST_SHOWN = 8
LEAST_SHOWN_OF_A_CAUSE = 3
FAILURES_PER_SHOWN = 48
MOST_CHECKED = 40
FEW_CASES = 64
FEW_NEIGHBOURS = 6
SCOUTING_SHARE = 0.35
MOST_SCOUTED = 1000
SCOUTED_NEAR_A_CAUSE = 100
LIKELY_FAILURE = 0.6  # an expected score under this makes a case worth checking
NEED_POWER = 3


@dataclass(eq=False)
class Aim:
    suspects: list[str]  # cases whose failures may be shown
    near: list[str]  # cases that a patch may be screened on
    focused: bool  # whether `near` shares the cause, or is just everything
    # Its failures are few. They are all shown, and a patch need only do no harm.
    sparing: bool
    least_shown: int = 1
    misses: int = 0  # proposals that came to nothing


def survey(ledger: Ledger) -> Steps[list[Aim]]:
    """The diagnosed causes, gravest first; without a diagnosis, an aim for each key and one for cases with none."""
    by_key: dict[str | None, list[Study]] = defaultdict(list)
    by_cause: dict[int, list[Study]] = defaultdict(list)
    for case in ledger.start.study:
        by_key[case.key].append(case)
        if case.cause is not None:
            by_cause[case.cause].append(case)
    if by_cause:
        aims = [_diagnosed(by_cause[cause], by_key, ledger.texts) for cause in sorted(by_cause)]
        failures = [case for aim in aims for case in aim.suspects[:MOST_CHECKED] if ledger.cases[case].scorable]
        yield from _scout(ledger, failures, [case for aim in aims for case in aim.near[:SCOUTED_NEAR_A_CAUSE]])
        return [aim for diagnosed in aims for aim in _by_plenty(ledger, diagnosed)]
    reported = ledger.shuffled(case for case in ledger.scorable if ledger.cases[case].failed)
    yield from _scout(ledger, reported, ledger.scorable)
    aims = [aim for key, cases in by_key.items() for aim in _undiagnosed(ledger, cases, focused=key is not None)]
    counts = {aim: len(likely_failures(ledger, aim, ledger.best)) for aim in aims}
    if sum(counts.values()) <= MOST_SHOWN:
        for aim in aims:
            aim.sparing = True
    return sorted((aim for aim in aims if counts[aim]), key=lambda aim: -counts[aim])


def _diagnosed(failures: list[Study], by_key: dict[str | None, list[Study]], texts: Texts) -> Aim:
    keys = dict.fromkeys(case.key for case in failures if case.key is not None)
    others = [case for key in keys for case in by_key[key]]
    others += texts.similar([case for case in failures if case.key is None])
    near = (case.id for case in (*failures, *others) if case.scorable and case.cause in (None, failures[0].cause))
    return Aim([case.id for case in failures], list(dict.fromkeys(near)), focused=True, sparing=True)


def _by_plenty(ledger: Ledger, aim: Aim) -> list[Aim]:
    """A cause with failures to spare is worth many patches, each of which must show a lead."""
    # Where neither keys nor text give it neighbours, any case may be the one that tells.
    focused = len(set(aim.near) - set(aim.suspects)) >= FEW_NEIGHBOURS
    panel = aim.near if focused else ledger.scorable
    plentiful = Aim(aim.near, panel, focused, sparing=False, least_shown=LEAST_SHOWN_OF_A_CAUSE if focused else 1)
    if len(panel) < FEW_CASES or len(likely_failures(ledger, plentiful, ledger.best)) <= MOST_SHOWN:
        return [aim]
    unscorable = [case for case in aim.suspects if not ledger.cases[case].scorable]
    return [plentiful, Aim(unscorable, aim.near, focused=True, sparing=True)]


def _undiagnosed(ledger: Ledger, cases: list[Study], *, focused: bool) -> list[Aim]:
    near = [case.id for case in cases if case.scorable]
    reported = [case.id for case in cases if case.failed]
    few = len(ledger.scorable) < FEW_CASES or len(near) < FEW_NEIGHBOURS
    if reported and not few:
        few = len({*reported, *(case for case in near if ledger.fails(ledger.best, case))}) <= MOST_SHOWN
    if few:
        return [Aim([case.id for case in cases], near, focused, sparing=True)]
    unscorable = [case for case in reported if not ledger.cases[case].scorable]
    return [Aim(near, near, focused, sparing=False), Aim(unscorable, near, focused, sparing=True)]


def _scout(ledger: Ledger, reported: list[str], others: list[str]) -> Steps[None]:
    """Find out what fails now: reported failures first, then cases that nobody has run."""
    unknown = [case for case in others if case not in ledger.expected and ledger.cases[case].failed is None]
    order = list(dict.fromkeys([*reported, *ledger.shuffled(unknown)]))
    most = min(math.ceil(ledger.runs * SCOUTING_SHARE), MOST_SCOUTED)
    ledger.learn((yield from ledger.run(ledger.best, order[:most])))


def likely_failures(ledger: Ledger, aim: Aim, parent: str) -> list[str]:
    expected = ledger.expected
    if not aim.sparing:
        shown = ledger.shown[parent]
        return [case for case in aim.suspects if expected.get(case, 1.0) < LIKELY_FAILURE and case not in shown]
    # A case shown in an earlier cycle may be shown again if it still fails. It still earns no credit.
    latest, memory, tried = ledger.latest.get(parent, {}), ledger.start.memory, ledger.fixes_tried[parent]

    def likely(case: Study) -> bool:
        reported = bool(case.failed) or case.cause is not None
        if not case.scorable:  # nothing can tell whether the carried work has fixed it, so assume so
            return reported and not (memory.carried and case.id in memory.shown_carried)
        if case.id in latest:
            return ledger.fails(parent, case.id)
        return reported or expected.get(case.id, 1.0) < LIKELY_FAILURE

    return [case for case in aim.suspects if case not in tried and likely(ledger.cases[case])]


def neediest(ledger: Ledger, aims: Sequence[Aim], parent: str) -> Aim | None:
    """Draw an aim, strongly favouring those with the most failing traffic: a fix there outweighs its side effects."""
    needs = [sum(ledger.cases[case].weight for case in likely_failures(ledger, aim, parent)) for aim in aims]
    if not any(needs):
        return None
    most = max(needs)
    return ledger.random.choices(aims, [(need / most) ** NEED_POWER for need in needs])[0]


def failures_to_show(ledger: Ledger, aim: Aim, parent: str, panel: Sequence[str] = ()) -> Steps[tuple[str, ...]]:
    """Cases that `parent` does fail. Every one shown is lost to screening, so those on the panel come last."""
    likely = ledger.shuffled(likely_failures(ledger, aim, parent))
    wanted = MOST_SHOWN if aim.sparing else min(aim.least_shown + len(likely) // FAILURES_PER_SHOWN, MOST_SHOWN)
    likely.sort(key=set(panel).__contains__)
    if not aim.focused and len(likely) > wanted > 1 and ledger.cases[likely[0]].text:
        # Nothing says which of them share a cause, so text is the best guess.
        alike = {case.id: place for place, case in enumerate(ledger.texts.similar([ledger.cases[likely[0]]]))}
        likely.sort(key=lambda case: alike.get(case, len(alike)))
    del likely[MOST_CHECKED:]
    found: list[str] = []
    while likely and len(found) < wanted:
        batch, likely = likely[: wanted - len(found)], likely[wanted - len(found) :]
        known = ledger.latest.setdefault(parent, {})
        unchecked = [case for case in batch if case not in known and ledger.cases[case].scorable]
        ledger.learn((yield from ledger.run(parent, unchecked)))
        # With no score to say otherwise, a likely failure is taken at its word.
        found += [case for case in batch if case not in known or ledger.fails(parent, case)]
    return tuple(found)
