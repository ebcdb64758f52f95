"""The default search: patch the failures, screen the patch, and stack the next on whatever survived."""

from contextlib import suppress

from strop.core.search import flips, panels
from strop.core.search.aims import FEW_FAILURES, Aim, failures_to_show, find_aims, likely_failures, neediest, together
from strop.core.search.moves import Propose, Screened, Search, SpentError, Start
from strop.core.search.state import SURELY_HELPS, SearchState, Steps

MOST_MISSES = 2
LEAST_RUNS = 8
PANEL = 40
LEFT_OVER = 0.25  # rewriting stops at this share of the failures, since the last few teach little
LEAST_MENDED = 3  # a rewrite that ends fewer failures counts as a miss
MOST_RECHECKED = 100  # cases that the screen left out, run to find what a rewrite broke
SHOWN_CREDIT = 0.75  # what a mended failure counts for if the proposer was shown it
LIKELY_HELPS = 0.6  # such credit needs this chance that the patch helps, and a recent one that surely did
BAR = 0.5  # in standard errors. The gate guards against harm; a screen only has to make the stack gain on average.


def iterative(start: Start) -> Search:
    state = SearchState(start)
    with suppress(SpentError):
        aims = (yield from find_aims(state)) if start.patches > 0 else []
        if start.urgent and aims:
            yield from _patch(state, aims[0])
        if start.rewrites and aims:
            aims = yield from _rewrite(state, aims)
        # Each cause has its turn, gravest first, unless patches are too often wasted to be spread so.
        first = list(aims) if state.trusts_proposer and any(case.cause is not None for case in start.study) else []
        while _can_patch(state):
            aim = first.pop(0) if first and state.trusts_proposer else neediest(state, aims, state.best)
            if aim is None:
                break
            if (yield from _patch(state, aim)) is None or aim.misses >= MOST_MISSES:
                aims.remove(aim)
    return state.outcome()


def _can_patch(state: SearchState) -> bool:
    """The first patch is always written, and so is one for an agent with no case to run."""
    return state.patches > 0 and (
        state.runs >= LEAST_RUNS or state.patches == state.start.patches or not state.scorable
    )


def _rewrite(state: SearchState, aims: list[Aim]) -> Steps[list[Aim]]:
    """A weak prompt gains most from a proposer that sees its failures all at once. Return the aims that are left."""
    everything, start, misses = together(state, aims), state.best, 0
    at_first = {aim: likely_failures(state, aim, start) for aim in aims}
    failing, is_clean = set(likely_failures(state, everything, start)), False
    enough = max(FEW_FAILURES, len(failing) * LEFT_OVER)
    while (len(failing) > enough or is_clean) and misses < MOST_MISSES and state.trusts_proposer and _can_patch(state):
        if (kept := (yield from _patch(state, everything))) is None:
            break
        if kept:
            untried = [case for case in state.shuffled(everything.near) if case not in state.latest.get(state.best, {})]
            state.learn((yield from state.run(state.best, untried[: min(MOST_RECHECKED, state.runs // 4)])))
        before, failing = failing, set(likely_failures(state, everything, state.best))
        misses += len(failing) > len(before) - LEAST_MENDED
        is_clean = failing < before and len(failing) >= LEAST_MENDED  # it broke nothing, so the rest may go as easily
    if len(aims) == 1 and misses >= MOST_MISSES and state.trusts_proposer:
        return []
    if state.best == start or not state.trusts_proposer:
        return aims
    # What remains of a cause that is mostly mended is not worth a call of its own.
    return [aim for aim, cases in at_first.items() if 2 * len(failing.intersection(cases)) > len(cases)]


def _patch(state: SearchState, aim: Aim) -> Steps[bool | None]:
    """Whether a patch was kept, or None if nothing is left to show."""
    parent = state.best
    if not (failures := (yield from failures_to_show(state, aim, parent))):
        return None
    if not (candidate := (yield from state.make(Propose(parent, failures)))):
        aim.misses += 1
        return False
    shows_all = state.trusts_proposer and set(likely_failures(state, aim, parent)) <= state.shown[candidate]
    if state.is_readable and (reason := (yield from panels.fixes_nothing(state, parent, candidate, failures))):
        kept, helps, shows_all = False, 0.0, True
    else:
        screen = _by_panel if state.is_graded else _by_flips
        kept, helps, reason = yield from screen(state, aim, parent, candidate)
    state.note_patch(helps)
    aim.misses += shows_all and not kept  # the next proposer would be asked the same
    if kept:
        state.best = candidate
        for case in failures:
            state.scores.pop(case, None)
        state.learn(
            {case: state.latest.get(candidate, {}).get(case, 1.0) for case in failures if state.cases[case].scorable}
        )
    yield Screened(candidate, kept, reason)
    return kept


def _by_flips(state: SearchState, aim: Aim, parent: str, candidate: str) -> Steps[tuple[bool, float, str]]:
    screen = flips.Screen(state, aim, parent, candidate)
    outlook = yield from screen.run()
    # A trusted proposer's patch has fixed what it was shown. However rare that is, it stays unless harm shows.
    is_safe = outlook.gain >= 0 or (state.trusts_proposer and not screen.broke_any)
    kept = is_safe and outlook.helps >= screen.least_hope
    generalises = outlook.helps >= LIKELY_HELPS and max([outlook.helps, *state.helped[-3:]]) >= SURELY_HELPS
    if aim.broad and generalises and not kept:
        # A rewrite that teaches much also breaks some cases, which the next one is shown and mends.
        shown = [case for case in sorted(state.fixes_tried[candidate]) if state.fails(parent, case)]
        mended = sum(state.cases[case].weight * state.latest.get(candidate, {}).get(case, 0.0) for case in shown)
        kept = SHOWN_CREDIT * mended + screen.net_flips() > 0
    return kept, outlook.helps, screen.conclude(kept=kept)


def _by_panel(state: SearchState, aim: Aim, parent: str, candidate: str) -> Steps[tuple[bool, float, str]]:
    """Scores between 0 and 1 move by degrees, so the two sides' means are compared."""
    barred = state.shown[candidate]
    near = panels.most_telling(state, aim, barred, PANEL * 3 // 4)
    panel = panels.Panel(panels.topped_up(state, near, barred, PANEL))
    has_room = sum(state.expected.get(case, 1.0) < 0.5 for case in near) >= FEW_FAILURES
    bar = BAR if has_room else panels.HARM
    lead = yield from panels.compare(state, panel, parent, candidate, bar)
    if kept := lead.errors >= bar:
        state.learn(lead.scores)
    return kept, float(kept) if has_room else state.record, str(lead)
