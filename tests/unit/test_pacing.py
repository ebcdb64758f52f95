"""`rollout.within`, and the expected end of each stage."""

from datetime import timedelta

import pytest

from benchmarks import rollout as simulated
from benchmarks.rollout import DAY, START, manifest_with
from strop.core import pacing, rollout
from strop.core.agent.manifest import parse_manifest
from strop.core.pacing import Traffic
from strop.core.rollout import Side, Stage
from strop.errors import InputError

PLAIN, WITHIN = manifest_with(), manifest_with("14d")


def read(manifest, share, runs, on_new, days, crashes=0):
    times = (START, START + days * DAY) if runs else ()
    stage = Stage(share, share == 90, False, runs, on_new, runs // 2, runs, *times)
    return rollout.read(manifest, stage, Side(on_new, crashes), Side(runs - on_new), {})


def days_left(found, now=START):
    return [round((stage.ends_at - now) / DAY) for stage in found.stages]


def at_the_start(manifest, per_day):
    return pacing.forecast(read(manifest, 10, 0, 0, 0).pace, START, Traffic(per_day * 7, START - 7 * DAY), START)


@pytest.mark.parametrize(
    ("on_new", "days", "filled", "progress"),
    [
        (77, 3.84, False, "77 of 155"),
        (156, 7.8, True, "156 runs"),
        (200, 0.1, True, "200 of 200"),
        (4, 90, False, "4 of 5 runs or subjects over 8 days, or 200 sooner"),
        (150, 0, False, "150 of 200"),  # a burst, and then silence
    ],
)
def test_a_stage_needs_the_runs_that_its_traffic_brings_in_its_part_of_the_time(on_new, days, filled, progress):
    reading = read(WITHIN, 50, 2 * on_new, on_new, days)
    assert (reading.filled, reading.progress[: len(progress)]) == (filled, progress)


def test_without_the_key_time_fills_no_stage():
    assert not read(PLAIN, 50, 398, 199, 365).filled


def test_unexplained_crashes_prolong_a_sized_stage():
    assert [read(WITHIN, 50, 60, 30, days, crashes=3).filled for days in (8, 40)] == [False, True]


def test_the_default_stages_are_said_to_be_far_off_at_forty_runs_a_day():
    found = at_the_start(PLAIN, 40)
    assert days_left(found) == [50, 70, 80, 86]
    assert found.text(START).startswith("At 40 runs a day, the 10% stage should end on 2030-02-20, the 25% stage on")
    assert "about 86 more days. Set `rollout.within" in found.warning
    assert at_the_start(PLAIN, 400).warning is None


def test_sized_stages_end_in_time_unless_there_is_next_to_no_traffic():
    assert (days_left(at_the_start(WITHIN, 40)), at_the_start(WITHIN, 40).warning) == ([1, 6, 13, 14], None)
    assert days_left(at_the_start(WITHIN, 4_000))[-1] == 1
    assert "well past `rollout.within`" in at_the_start(WITHIN, 2).warning
    assert "no expected end" in at_the_start(WITHIN, 0).text(START)


def test_a_few_runs_that_have_only_just_come_give_no_rate():
    pace = read(PLAIN, 10, 0, 0, 0).pace
    found = [pacing.forecast(pace, START, Traffic(runs, START - DAY / 24), START).runs_per_day for runs in (1, 20)]
    assert found == [0, pytest.approx(480)]


def test_the_expected_end_moves_on_while_no_run_comes():
    pace = read(PLAIN, 90, 100, 90, 1).pace
    soon, late = (pacing.forecast(pace, START, Traffic(0, None), START + days * DAY) for days in (1, 100))
    assert (days_left(soon, START + DAY), days_left(late, START + 100 * DAY)) == ([1], [122])


def test_a_short_rollout_shortens_only_the_least_times_that_the_owner_left_out():
    head = b'name = "a"\nentry = "a.py:f"\n[may_change]\n[rollout]\n'
    policy = parse_manifest(head + b'within = "1h"\nwatch = "2h"').policy()
    assert (policy.stage_time, policy.watch) == (pytest.approx(255, abs=1), timedelta(hours=2).total_seconds())
    with pytest.raises(InputError, match="within"):
        parse_manifest(head + b'within = "0d"')


def test_a_harmless_version_is_stable_in_about_two_weeks():
    assert 13 < simulated.measure("", 0.2, 0.2, None, range(3), WITHIN, 40)["days_to_stable"] < 16
