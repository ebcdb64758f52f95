import random
from datetime import UTC, datetime, timedelta

import pytest

from strop.core import lifecycle, triggers, warning_signs
from strop.core import messages as m
from strop.core.agent.manifest_schema import Outcomes, Trigger
from strop.core.feedback import delayed_outcomes
from strop.core.feedback.cases import is_failure
from strop.core.feedback.items import Feedback
from strop.core.triggers import Failures, Reading
from strop.errors import InputError
from tests.unit.folders import manifest
from tests.unit.life import Life

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


@pytest.mark.parametrize(
    ("terms", "fresh", "due"),
    [
        ({}, [Failures(4)], None),
        ({}, [Failures(5)], "5 failures"),
        ({"per_key": 3}, [Failures(2, "A"), Failures(2, "B")], None),
        ({"per_key": 3}, [Failures(4)], None),
        ({"per_key": 3, "within": "1d"}, [Failures(3, "A"), Failures(1, "B")], "3 failures on A within 1d"),
        ({"per_author": 2}, [Failures(50, "A", "ann"), Failures(50, "B", "ann"), Failures(50)], None),
        ({"per_author": 2}, [Failures(2, author="ann"), Failures(2), Failures(1, author="bo")], "5 failures"),
        ({"authors": ["ann", "bo"]}, [Failures(50, author="ann")], None),
        ({"authors": ["ann", "bo"]}, [Failures(4, author="ann"), Failures(1, author="bo")], "5 failures"),
        ({"authors": ["ann"]}, [Failures(5, author="ann")], "5 failures"),
        ({"per_author": 2}, [Failures(5, measured=True)], "5 failures"),
    ],
)
def test_failures_are_counted(terms, fresh, due):
    assert triggers.of_failures(Trigger(**terms), fresh).due == due


def test_progress_says_what_the_cap_left_out():
    reading = triggers.of_failures(Trigger(per_author=2, per_key=3), [Failures(9, "A", "ann")])
    assert reading.progress == "2 of 5 failures (7 more are over the cap for one author); 2 of 3 failures on A"


def test_one_critical_report_is_enough_unless_that_is_off():
    assert triggers.of_critical(Trigger(), 1).due == "1 critical report"
    assert not triggers.of_critical(Trigger(), 0).due
    assert not triggers.of_critical(Trigger(critical=False), 1).due
    assert is_failure(manifest(), Feedback(comment="an outage", critical=True))
    assert not is_failure(manifest(), Feedback(score=1, critical=True))


@pytest.mark.parametrize(
    ("values", "fires"), [([0] * 9, False), ([0.1] * 10, False), ([0] * 99 + [1], False), ([1] * 9 + [0] * 10, True)]
)
def test_a_floor_needs_a_full_window_under_it(values, fires):
    assert bool(triggers.of_floor(Trigger(window=10, floors={"recall": 0.1}), "recall", values).due) == fires


def test_a_floor_reads_only_the_live_version():
    agent = manifest("[may_change]\n[trigger]\nwindow = 2\nfloors = { recall = 0.5 }")
    runs = [{"version": 1, "metrics": {"recall": 0}}] * 2
    assert [bool(triggers.of_sign(agent, "floor recall", runs, live).due) for live in (1, 2)] == [True, False]


@pytest.mark.parametrize(
    ("sign", "odd"),
    [("crashes", {"error": "boom"}), ("abstentions", {"output": "Ask a Human"}), ("drift", {"input": "my loan"})],
)
def test_a_sign_fires_on_a_rise_and_not_on_a_level(sign, odd):
    agent = manifest(top='abstentions = ["ask a human"]')

    def due(*per_hundred):
        usual = {"input": "my card", "output": "fine"}
        runs = [usual | odd if place < count else usual for count in per_hundred for place in range(100)]
        return triggers.of_sign(agent, sign, runs, 1).due

    assert sign in due(5, 5, 40)
    assert not (due(40, 40, 40) or due(5, 5, 8) or due(90))


def test_drift_is_rare_in_one_source_and_found_in_words_and_numbers():
    chance = random.Random(1)
    words = [first + second for first in "abcdefgh" for second in "abcdefgh"]

    def inputs(count, level=0, *extra):
        return [{"q": " ".join([*chance.sample(words, 6), *extra]), "n": chance.gauss(level, 1)} for _ in range(count)]

    assert sum(bool(warning_signs.drift(inputs(100), inputs(50), alpha=0.05)) for _ in range(100)) <= 5
    assert warning_signs.drift(inputs(400), inputs(80) + inputs(20, 0, "loan")).moved[0].feature == '"loan"'
    assert warning_signs.drift(inputs(400), inputs(100, 1)).moved[0].feature.startswith("`n` under")


def test_abstentions_are_told_from_answers():
    assert all(map(warning_signs.abstains, ["I don\u2019t know.", {"reply": "Sorry, I can't help"}, "unknown"]))
    gave_up = ["Sorry, I really don't know.", "I dont know", "I couldn't find any relevant information on that."]
    assert all(map(warning_signs.abstains, gave_up))
    assert not warning_signs.abstains("I couldn't find any unpaid invoices, so you owe nothing.")
    assert not any(map(warning_signs.abstains, ["The unknown soldier", "If you don't know, call us", 0, None]))


def test_a_schedule_fires_when_its_time_has_come_and_there_is_news():
    def read(hours, news=True):
        reading = triggers.of_schedule(3_600, NOON, NOON + hours * HOUR, news=news)
        return reading.due, reading.wake_at

    assert read(0.5) == (None, NOON + HOUR)
    assert read(1) == read(50) == ("the schedule (every 1h)", None)
    assert read(2.5, news=False) == (None, NOON + 3 * HOUR)


def test_triggers_combine():
    readings = [Reading("a", "a!"), Reading(None, "", NOON + HOUR), Reading(None, "c", NOON), Reading("d", "d!")]
    assert triggers.combined(readings) == Reading("a; d", "a!; c; d!", NOON)


def test_the_survey_sets_one_timer_which_runs_while_paused():
    life = Life()
    life.send(m.Pause())
    life.send(m.Surveyed(wake_at=life.now + HOUR))
    before = len(life.effects(m.Survey))
    life.wait(3_599)
    assert len(life.effects(m.Survey)) == before
    life.wait(1)
    assert (len(life.effects(m.Survey)), lifecycle.next_deadline(life.state, life.now)) == (before + 1, None)
    life.send(m.Surveyed(wake_at=life.now - HOUR))
    assert lifecycle.next_deadline(life.state, life.now) == life.now + timedelta(seconds=1)


def test_checks_that_fall_due_together_share_a_timer():
    terms = Outcomes(after="100h")
    assert delayed_outcomes.reading(terms, 10_000, 0, NOON) == Reading(None, "10,000 outcomes pending", NOON + HOUR)
    assert delayed_outcomes.reading(terms, 0, 0, None).wake_at is None


@pytest.mark.parametrize(
    ("printed", "said"),
    [(b"\nhello", "line 2 .* is not JSON"), (b'{"run": "a"}', "needs the"), (b'{"run": "b", "score": 1}', "not asked")],
)
def test_what_the_command_prints_is_checked(printed, said):
    with pytest.raises(InputError, match=said):
        delayed_outcomes.fetched(printed, {"a"})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[trigger]\ndrift = true\nwindow = 5", "30 runs or more"),
        ("[trigger]\nfloors = { score = 80 }", "scores are 0 to 1"),
        ('"f.py" = "code"\n[outcomes]\nafter = "1d"\ncommand = ["python", "f.py"]', "No patch may change it"),
    ],
)
def test_a_trigger_that_cannot_work_is_refused(text, said):
    with pytest.raises(InputError, match=said):
        manifest(f"[may_change]\n{text}")
