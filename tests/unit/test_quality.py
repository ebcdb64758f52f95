"""Reading counts as quality, and placing them in a plot."""

import pytest

from strop.core.explain import quality
from strop.core.explain.quality import DAY, HOUR, Counts, Mark, Slot, Span, moment
from strop.server.dashboard import plots

BORN = 1_800_000_007


@pytest.mark.parametrize("life", [0, 40, HOUR - 1, HOUR, 3 * DAY, 365 * DAY, 3_650 * DAY])
def test_a_span_covers_a_life_of_any_length_in_few_slots_that_the_store_keeps(life):
    span = quality.span(BORN, BORN + life)
    assert span.start <= BORN <= BORN + life < span.end
    assert (span.end - span.start) / span.step <= quality.MOST_SLOTS
    assert life < HOUR or span.grain > 1


@pytest.mark.parametrize(
    ("counts", "measure", "value"),
    [
        (Counts(runs=1_000, good=30, failures=10), "ratings", 0.75),
        (Counts(runs=100, good=5, failures=95), "ratings", 0.05),
        (Counts(runs=1_000, failures=50), "runs", 0.95),
        (Counts(runs=1_000, good=1, failures=50), "runs", 0.95),
        (Counts(failures=50), "complaints", 50),
    ],
)
def test_the_measure_is_the_one_that_the_feedback_supports(counts, measure, value):
    found = quality.read(Span(0, 60, 1), [Slot(0, False, 1, 1, counts)])
    assert (found.measure, found.points[0].value) == (measure, pytest.approx(value))


def test_one_burst_of_good_ratings_does_not_change_the_measure():
    counts = [Counts(runs=500, failures=25)] * 3 + [Counts(runs=500, good=200, failures=25)]
    assert quality.read(Span(0, 60, 1), [Slot(at, False, 1, 1, c) for at, c in enumerate(counts)]).measure == "runs"


def test_silence_is_not_a_good_score():
    assert quality.read(Span(0, 60, 1), [Slot(0, False, 1, 1, Counts(runs=500))]).points == []


def test_thin_slots_are_joined_but_not_across_a_publish():
    slots = [Slot(at, False, version, version, Counts(good=8)) for at, version in enumerate([1, 1, 1, 1, 2, 2])]
    points = quality.read(Span(0, 60, 1), slots).points
    assert [(point.newest_version, point.counts.good) for point in points] == [(1, 24), (1, 8), (2, 16)]


def test_the_line_steps_at_a_publish():
    slots = [Slot(0, False, 1, 1, Counts(good=5, failures=15)), Slot(80, False, 2, 2, Counts(good=20))]
    plot = plots.plot(quality.read(Span(0, 100, 20), slots, [Mark(moment(40), "published", 2)]))
    assert plot.lines == [(False, "10.0,75.0 40.0,75.0 40.0,0.0 90.0,0.0")]


def test_a_year_of_versions_is_marked_without_a_thicket_of_labels():
    span = quality.span(BORN, BORN + 365 * DAY)
    slots = [Slot(at, False, 1, 1, Counts(good=97, failures=3)) for at in range(span.start, span.end, span.step)]
    marks = [Mark(moment(BORN + number * 60_000), "published", number) for number in range(1, 501)]
    plot = plots.plot(quality.read(span, slots, [*marks, Mark(moment(BORN + DAY), "reverted", 1)]))

    assert sum(len(flag.versions) for flag in plot.flags) == 501
    assert [flag.event for flag in plot.flags if flag.labelled] == ["reverted"]
    assert [label for _, label in plot.up] == ["96%", "97%", "98%", "99%", "100%"]
    assert {dot.y for dot in plot.dots} == {75}
    assert 2 <= len(plot.across) <= plots.MOST_TICKS
