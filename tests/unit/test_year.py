"""The simulation of a year, on one seed, and the revert of a merged edit on its store."""

from benchmarks.year.__main__ import CHECKS, simulate
from benchmarks.year.people import Year
from benchmarks.year.store import in_place_of_postgres
from strop.core import messages as m
from strop.delivery import reverting
from strop.engine.ports import Version

SEED, REPEATS, WEEKS = 10, 240, 16  # in these weeks, a patch memorises the duplicate user's question
EVENTFUL = 1  # a seed with a worse proposal, an edit and an outage


def failed(counts):
    """But for the share of fixes that go out, which takes many years to measure."""
    return [check.misses for check in CHECKS if check.among != "fixes" and not check.holds(counts)]


def test_no_worse_proposal_goes_out():
    counts, _ = simulate(EVENTFUL, None, REPEATS, WEEKS)
    assert failed(counts) == []
    assert all(counts[name] for name in ("worse", "edits", "outages"))


def test_near_duplicates_that_count_apart_are_caught():
    assert "worse published" in failed(simulate(SEED, "near-duplicates", REPEATS, WEEKS)[0])


async def test_the_revert_of_an_edit_names_the_learning_that_was_withdrawn_for_it():
    service = Year(SEED).service
    service.agent.history.published |= {1: Version(1, "a"), 2: Version(2, "b", 1, cycle=1), 3: Version(3, "c", 1)}
    withdrawal = m.Revert(ref=service.agent.ref, version=2, to=1, revision=3, by="ann", reason=m.WITHDRAWN)
    service.store.reverts[2] = withdrawal, service.now
    with in_place_of_postgres():
        await reverting.record(
            service.store, m.Revert(ref=service.agent.ref, version=3, to=1, revision=5, by="strop", reason="it crashed")
        )
    assert "it crashed. v1 lacks what Strop had learned in v2" in service.store.logged
