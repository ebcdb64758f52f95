"""What a workflow that starts from the records goes on with."""

import pytest

from strop.core import messages as m
from strop.core.lifecycle import State
from tests.unit.life import HOUR, POLICY, Life

MINE = m.Plan(snapshot="mine", by="ann")


def restored(*unfinished, life=None, **fields):
    """With no life of its own given, as by a new workflow."""
    lost, life = not life, life or Life()
    if lost:
        life.state = State(ref=life.state.ref)
    life.done.clear()
    cycles = [
        m.Unfinished(number=n, state=state, trigger=f"trigger {n}", plan=plan)
        for n, (state, plan) in enumerate(unfinished, 1)
    ]
    known = {"lineage": [1], "newest": 1, "stable": 1, "revision": 1, "live_snapshot": "s0", "policy": POLICY}
    life.send(m.Records(**known | fields, lost=lost, cycles=len(cycles), unfinished=cycles))
    return life


def marks(life):
    return [(mark.cycle, mark.state) for mark in life.effects(m.MarkCycle)]


def test_an_edit_is_recorded_only_while_it_waits():
    life = Life()
    life.register()
    assert not life.effects(m.KeepEdit)
    life.channel_up = False
    life.send(m.Register(snapshot="first"))
    life.wait(HOUR)
    life.send(m.Register(snapshot="second"))
    life.send(m.Register(snapshot=life.state.live_snapshot))
    kept = [(each.version, each.edit and each.edit.snapshot) for each in life.effects(m.KeepEdit)]
    assert kept == [(3, "first"), (3, "second"), (3, None)]


def test_a_waiting_edit_goes_out():
    life = restored(waiting_edit=m.Register(snapshot="edit", by="ann"))
    assert [(each.version, each.snapshot, each.by) for each in life.published] == [(2, "edit", "ann")]


def test_an_edit_that_went_live_though_its_activity_failed_is_not_published_again():
    life = Life()
    life.state.owners_edit = m.Register(snapshot="edit")
    assert not restored(life=life, lineage=[1, 2], newest=2, live_snapshot="edit").published


def test_the_queue_goes_on_and_a_search_that_was_running_is_cancelled():
    life = restored(("running", m.Plan()), ("queued", MINE))
    assert marks(life) == [(1, "cancelled"), (2, "running")]
    assert [(order.cycle, order.snapshot, order.by) for order in life.running.values()] == [(2, "mine", "ann")]


@pytest.mark.parametrize("state", ["running", "waiting"])
def test_a_patch_that_was_cut_short_goes_to_one_new_cycle(state):
    life = restored((state, MINE))
    assert marks(life) == [(2, "queued"), (1, "cancelled"), (2, "running")]
    assert life.status.last_outcome.endswith("so cycle 2 takes its place")
    assert marks(restored((state, MINE), ("queued", MINE))) == [(1, "cancelled"), (2, "running")]


def test_a_workflow_that_fell_out_of_step_does_not_pay_for_the_same_cycle_again():
    life = restored(("running", MINE), life=Life())
    assert marks(life) == [(1, "cancelled")]
    assert life.status.last_outcome.endswith("so its patch has to be proposed again")


def test_an_archived_agent_keeps_no_queue():
    assert marks(restored(("running", MINE), ("queued", m.Plan()), archived=True)) == [
        (1, "cancelled"),
        (2, "cancelled"),
    ]


def test_a_renewed_state_holds_no_texts_and_its_cycles_go_on():
    life = Life()
    for snapshot in ("running", "mine"):
        life.send(m.Improve(snapshot=snapshot, reason="a secret"))
    life.send(m.Rejected(count=1, reasons=["a secret"]))
    life.state = life.state.wordless()
    assert "secret" not in life.state.model_dump_json()
    restored(("running", m.Plan(snapshot="running")), ("queued", MINE), life=life)
    assert (life.effects(m.Cancel), life.state.cycle.trigger) == ([], "trigger 1")
    life.finish(None)
    assert (life.state.cycle.plan, life.state.cycle.trigger) == (MINE, "trigger 2")
