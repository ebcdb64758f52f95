"""Choosing which patches to make, and which to keep.

To add a strategy, write a function from `Start` to `Search` (see `moves`), and give it a line in `STRATEGIES`.
"""

from strop.core.search.evolutionary import evolutionary
from strop.core.search.iterative import iterative
from strop.core.search.moves import Memory, Search, Start

FREE_SEARCHES, MOST_CAUTION = 10, 16
LIKELY_HELPS, HELP_BY_LUCK = 0.85, 4  # up to so many recent patches seem that likely to help where none does

STRATEGIES = {
    "iterative": iterative,
    "evolutionary": evolutionary,
}


def search(strategy: str, start: Start) -> Search:
    if strategy not in STRATEGIES:
        raise ValueError(f"there is no search strategy {strategy!r}: choose {' or '.join(STRATEGIES)}")
    return STRATEGIES[strategy](start)


def after_gate(memory: Memory, proposal: str, verdict: str) -> Memory:
    """What the next cycle starts from. The verdict is all that a search ever learns of held-out cases."""
    if verdict == "unsure":
        return memory.model_copy(update={"carried": proposal, "waited": memory.waited + 1})
    shown = sorted({*memory.shown, *memory.shown_carried}) if verdict == "better" else memory.shown
    return memory.model_copy(update={"carried": None, "waited": 0, "shown": shown, "shown_carried": []})


def after_proof(memory: Memory) -> Memory:
    """The gate has found a proposal `better`, whether or not the search has gone on from it since."""
    trust = max(memory.trust, Memory().trust) if memory.trust > 0 or memory.unproven <= 1 else memory.trust
    return memory.model_copy(update={"unproven": 0, "trust": trust})


def caution(memory: Memory) -> float:
    """How many times the usual evidence the gate asks of the search's proposals.

    Each has its own small chance of passing by luck, and a search that finds nothing offers hundreds a year. So the
    bar rises while none is proven, and falls again as recent patches help.
    """
    helpful = max(sum(helps >= LIKELY_HELPS for helps in memory.helped) - HELP_BY_LUCK, 0)
    return max(min(memory.unproven - FREE_SEARCHES, MOST_CAUTION * 0.5**helpful), 1.0)
