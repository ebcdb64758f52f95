"""The checks of `benchmarks.faults`: a sound life passes them all, and each doctored one fails the right check."""

from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.faults import checks
from benchmarks.faults.diary import AFTER, BEFORE, SERVED, Diary
from benchmarks.faults.ledger import Ledger, Notice
from benchmarks.faults.records import Records, Version


class Life:
    """v2 was approved and is stable. v3 waited out the cooldown, and its owner rolled it back."""

    def __init__(self):
        versions = [
            Version(1, "a", None, at=0),
            Version(2, "b", 1, at=100, cycle=1, verdict="unsure", scores=50, ready_at=90),
            Version(3, "c", 2, at=160, cycle=2, reverted=True, verdict="better", scores=50, ready_at=130),
        ]
        routings = [(1, 1, 1, 100), (2, 2, 1, 25), (3, 2, 2, 100), (4, 3, 2, 25), (5, 2, 2, 100)]
        state = {"phase": "idle", "busy": False, "trouble": None, "detail": "", "proposal": None, "feedback_total": 3}
        self.records = Records(
            state=state | {"live_version": 2, "stable_version": 2, "share": 100},
            feedback=["one", "two", "unanswered"],
            runs=["run"],
            failures=1,
            tallies={"feedback": 3, "runs": 1, "failures": 1},
            versions=versions,
            routings=[dict(zip(("revision", "live", "stable", "share"), row, strict=True)) for row in routings],
            head={"revision": 5, "live": 2, "stable": 2},
            log=[("published", 1), ("published", 2), ("published", 3), ("reverted", 3)],
            cycles={1: "published", 2: "published", 3: "dropped"},
            waiting={"undone errands": 0},
        )
        self.ledger = Ledger(
            cooldown=60,
            sent={"one", "two", "unanswered", "never arrived"},
            acknowledged={"one", "two"},
            runs={"run"},
            approvals={"b"},
            rollbacks={3},
            notices=[
                Notice("version.announced", "m1", 5, 1, None, "a"),
                Notice("version.announced", "m2", 98, 2, 1, "b"),
                Notice("version.announced", "m2", 99, 2, 1, "b"),
                Notice("version.announced", "m3", 159, 3, 2, "c"),
                Notice("version.reverted", "m4", 170, 3),
            ],
        )

    def version(self, number, **changes):
        self.records.versions[number - 1] = replace(self.records.versions[number - 1], **changes)

    def notice(self, place, **changes):
        self.ledger.notices[place] = replace(self.ledger.notices[place], **changes)


UNASKED = {"cycle": 3, "snapshot": "d"}
DOCTORED = {
    checks.nothing_is_lost: [
        ("feedback is lost", lambda it: it.records.feedback.remove("two")),
        ("runs are lost", lambda it: it.records.runs.clear()),
    ],
    checks.nothing_is_doubled: [
        ("stored twice", lambda it: it.records.feedback.append("one")),
        ("nobody sent", lambda it: it.ledger.sent.remove("one")),
        ("tally of feedback is 4", lambda it: it.records.tallies.update(feedback=4)),
        ("tally of runs is 0", lambda it: it.records.tallies.pop("runs")),
        ("tally of failures is 2", lambda it: it.records.tallies.update(failures=2)),
    ],
    checks.each_version_is_published_once: [
        ("numbered [1, 2, 4]", lambda it: it.version(3, version=4)),
        ("published twice", lambda it: it.version(3, snapshot="b")),
        ("published twice", lambda it: it.version(3, cycle=1)),
        ("published 2 times", lambda it: it.records.log.append(("published", 2))),
        ("reverted 0 times", lambda it: it.records.log.pop()),
        ("and is waiting", lambda it: it.records.cycles.update({2: "waiting"})),
    ],
    checks.each_version_is_announced: [
        ("v1 went live unannounced", lambda it: it.ledger.notices.pop(0)),
        ("v3 went live unannounced", lambda it: it.notice(3, at=161)),
        ("v3 went live unannounced", lambda it: it.notice(3, snapshot="another")),
        ("never announced", lambda it: it.ledger.notices.pop()),
        ("never made", lambda it: it.version(3, reverted=False)),
        ("two ids", lambda it: it.notice(2, id="m9")),
    ],
    checks.each_proposal_is_gated: [
        ("v3 went out ungated", lambda it: it.version(3, verdict=None)),
        ("v3 went out ungated", lambda it: it.version(3, verdict="worse")),
        ("v3 went out ungated", lambda it: it.version(3, scores=0)),
        ("v2 went out unapproved", lambda it: it.version(2, snapshot="not the one approved")),
        ("v3 went out unapproved", lambda it: setattr(it.ledger, "asks", True)),
    ],
    checks.cooldowns_are_kept: [("59.9 s into", lambda it: it.version(3, at=159.9))],
    checks.routing_agrees: [
        ("skips a revision", lambda it: it.records.routings.pop(1)),
        ("the agent's row", lambda it: it.records.head.update(live=3)),
        ("not reverted are [1]", lambda it: it.version(2, reverted=True)),
        ("rollback of v2", lambda it: it.ledger.rollbacks.add(2)),
        ("(2, 2, 50) in the workflow", lambda it: it.records.state.update(share=50)),
    ],
    checks.it_is_at_rest: [
        ("does not answer", lambda it: setattr(it.records, "state", None)),
        ("not at rest", lambda it: it.records.state.update(busy=True)),
        ("not at rest", lambda it: it.records.state.update(phase="improving")),
        ("survey failed", lambda it: it.records.state.update(trouble="survey failed")),
        ("heard of 2 of 3", lambda it: it.records.state.update(feedback_total=2)),
        ("open cycles", lambda it: it.records.cycles.update({3: "running"})),
        ("open cycles", lambda it: it.records.state.update(proposal={"cycle": 3})),
        ("nobody was asked", lambda it: it.records.state.update(phase="awaiting_approval", proposal=UNASKED)),
        ("1 undone errands", lambda it: it.records.waiting.update({"undone errands": 1})),
    ],
    checks.no_cycle_fails: [("cycle 3 failed", lambda it: it.records.cycles.update({3: "failed"}))],
}


@pytest.mark.parametrize("check", checks.CHECKS)
def test_a_check_passes_a_sound_life_and_catches_each_doctored_one(check):
    sound = Life()
    assert list(check(sound.records, sound.ledger)) == []
    for words, doctor in DOCTORED[check]:
        life = Life()
        doctor(life)
        assert words in " ".join(check(life.records, life.ledger))


def test_a_run_without_publishes_or_reverts_is_vacuous():
    life, needed = Life(), ["publishes", "reverts", "approved publishes", "publishes that a cooldown held"]
    assert checks.vacuous(checks.work_done(life.records, life.ledger), needed) == []
    del life.records.versions[1:]
    assert len(checks.vacuous(checks.work_done(life.records, life.ledger), needed)) == 4


def test_a_500_is_no_clear_refusal():
    assert checks.unclear(Counter({(503, "Try again."): 4, (500, "Oops."): 2})) == ["2 requests got 500: Oops."]


def test_an_activity_is_reached_once_it_has_failed_on_both_sides(tmp_path):
    worker, reader = Diary(tmp_path / "diary"), Diary(tmp_path / "diary")
    for what, name in [(SERVED, "publish"), (SERVED, "revert"), (BEFORE, "publish"), (BEFORE, "revert")]:
        worker.note(what, name)
    assert reader.unreached() == ["publish", "revert"]
    worker.note(AFTER, "revert")
    assert reader.unreached() == ["publish"]
