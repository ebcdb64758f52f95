"""Where the parts of the plots of quality, a problem and a trial go, in percentages, so that they fit any width."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby, pairwise

from strop.core.explain.quality import DAY, HOUR, LEAST_IN_A_POINT, MINUTE, STEPS, Mark, Point, Quality, moment
from strop.core.problems.views import Share
from strop.core.trial.recap import Course

MOST_TICKS = 5
MOST_LABELLED = 12  # marks of one kind; any more stand as bare ticks
LABEL_ROOM = 9.0
_TICK_STEPS = (*STEPS, *(days * DAY for days in (2, 4, 7, 14, 28, 56, 91, 182, 364)))


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    thin: bool  # it rests on little
    point: Point


@dataclass(frozen=True)
class Flag:
    """One publish or revert, or several that are too close to tell apart."""

    x: float
    event: str
    versions: list[int]
    labelled: bool


@dataclass(frozen=True)
class Plot:
    dots: list[Dot]
    lines: list[tuple[bool, str]]  # whether it is a reverted version's, and its points
    flags: list[Flag]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]


@dataclass(frozen=True)
class Period:
    start: datetime
    end: datetime
    marks: Sequence[Mark]


def plot(quality: Quality) -> Plot:
    low, high, step = _scale(quality)

    def height(value: float) -> float:
        return round(100 * (high - value) / (high - low), 2)

    dots = [
        Dot(
            _place(quality, point.start + (point.end - point.start) / 2),
            height(point.value),
            quality.measure != "complaints" and point.counts.weight(quality.measure) < LEAST_IN_A_POINT,
            point,
        )
        for point in quality.points
    ]
    published = {mark.version: _place(quality, mark.at) for mark in quality.marks if mark.event == "published"}
    lines = [(False, _through([dot for dot in dots if not dot.point.reverted], published))]
    for _, own in groupby((dot for dot in dots if dot.point.reverted), lambda dot: dot.point.newest_version):
        lines.append((True, _through(list(own), published)))
    levels = [low + step * number for number in range(round((high - low) / step) + 1)]
    up = [(height(level), f"{level:,.0f}" if quality.measure == "complaints" else f"{level:.0%}") for level in levels]
    flags = [flag for event in ("published", "reverted") for flag in _flags(quality, event)]
    return Plot(dots, lines, flags, _ticks(quality), up)


def sparkline(quality: Quality) -> str:
    """The versions that were kept, from edge to edge. One point makes a level line."""
    low, high, _ = _scale(quality)
    heights = [100 * (high - point.value) / (high - low) for point in quality.points if not point.reverted]
    heights *= 2 if len(heights) == 1 else 1
    return " ".join(f"{100 * place / (len(heights) - 1):.1f},{y:.1f}" for place, y in enumerate(heights))


def _scale(quality: Quality) -> tuple[float, float, float]:
    """The bottom, the top, and the step between two levels. Shares that are all high get the room to differ."""
    values = [point.value for point in quality.points]
    if quality.measure == "complaints":
        step = _round_up(max([*values, 4]) / 4)
        return 0, 4 * step, step
    step = next(step for step in (0.01, 0.05, 0.1, 0.25) if 1 - 4 * step <= min(values, default=0))
    return 1 - 4 * step, 1, step


def _round_up(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * times for times in (1, 2, 5, 10) if unit * times >= least)


def _place(over: Quality | Period, time: datetime) -> float:
    return round(100 * ((time - over.start) / (over.end - over.start)), 2)


def _through(dots: Sequence[Dot], published: Mapping[int, float]) -> str:
    """From one version to the next the line steps at the publish. A slope would show a gain before its cause."""
    corners = [(dot.x, dot.y) for dot in dots[:1]]
    for last, dot in pairwise(dots):
        version = dot.point.newest_version
        if version > last.point.newest_version == last.point.oldest_version and version in published:
            x = min(max(published[version], last.x), dot.x)
            corners += [(x, last.y), (x, dot.y)]
        corners.append((dot.x, dot.y))
    return " ".join(f"{x},{y}" for x, y in corners)


def _flags(over: Quality | Period, event: str) -> list[Flag]:
    groups: list[tuple[float, list[Mark]]] = []
    for mark in (mark for mark in over.marks if mark.event == event):
        x = _place(over, mark.at)
        if not groups or x - groups[-1][0] >= 1:
            groups.append((x, []))
        groups[-1][1].append(mark)
    flags, room_until = [], math.inf
    for x, marks in reversed(groups):  # the newest is the surest of its label
        labelled = x <= room_until and len(groups) <= MOST_LABELLED
        room_until = x - LABEL_ROOM if labelled else room_until
        flags.append(Flag(x, event, [mark.version for mark in marks], labelled))
    return flags[::-1]


def _ticks(over: Quality | Period) -> list[tuple[float, str]]:
    start, end = int(over.start.timestamp()), int(over.end.timestamp())
    step = next((step for step in _TICK_STEPS if step * MOST_TICKS >= end - start), (end - start) // MOST_TICKS)
    times = [moment(at) for at in range(-(-start // step) * step, end + 1, step)]
    return [(x, _spoken(time, step)) for time in times if 4 <= (x := _place(over, time)) <= 96]


def _spoken(time: datetime, step: int) -> str:
    if step > 91 * DAY:
        return f"{time:%b %Y}"
    if step >= DAY or (step >= HOUR and not time.hour):
        return f"{time.day} {time:%b}"
    return f"{time:%H:%M}" if step >= MINUTE else f"{time:%H:%M:%S}"


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    y: float  # of the least share that the problem can have
    top: float  # of the most
    label: str
    share: Share


@dataclass(frozen=True)
class SharePlot:
    bars: list[Bar]
    flags: list[Flag]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]
    is_cut: bool  # a bar would reach above the top


def shares_by_day(days: Mapping[datetime, Share], over: Period) -> SharePlot:
    """`days` are by their midnights."""
    places = [(_place(over, day + timedelta(hours=12)), _spoken(day, DAY), share) for day, share in days.items()]
    flags = [flag for event in ("published", "reverted") for flag in _flags(over, event)]
    return _share_plot(places, 100 / (over.end - over.start).days, flags)


def shares_by_version(versions: Mapping[int, Share]) -> SharePlot | None:
    if not versions:
        return None
    room = 100 / len(versions)
    places = [(room * (place + 0.5), f"v{version}", share) for place, (version, share) in enumerate(versions.items())]
    return _share_plot(places, room, [])


def _share_plot(places: Sequence[tuple[float, str, Share]], room: float, flags: list[Flag]) -> SharePlot:
    """Each place is a bar's middle. Many unsorted failures are cut off at the top, or they would flatten the rest."""
    least, most = (max(getattr(share, end) for *_, share in places) for end in ("at_least", "at_most"))
    step = min(_round_up(max(0.004, min(most, 3 * least or most)) / 4), 0.25)
    width = round(min(room * 0.7, 14), 2)

    def height(value: float) -> float:
        return round(max(100 - 25 * value / step, 0), 2)

    bars = [
        Bar(round(x - width / 2, 2), width, height(share.at_least), height(share.at_most), label, share)
        for x, label, share in places
    ]
    across: list[tuple[float, str]] = []
    for x, label, _ in reversed(places):
        if not across or across[-1][0] - x >= 100 / MOST_TICKS + 2:
            across.append((round(x, 2), label))
    up = [(height(step * level), f"{100 * step * level:.3g}%") for level in range(5)]
    return SharePlot(bars, flags, across, up, most > 4 * step)


@dataclass(frozen=True)
class TrialPlot:
    """In percent of the plot's width and height, from the top left."""

    line: list[tuple[float, float]]
    better: float
    even: float
    worse: float
    resumed: float | None
    cases: int


def trial_plot(course: Course) -> TrialPlot | None:
    """One line, on a logarithmic scale: up by the wealth for the proposal, or down by that against it."""
    cases, bar = course.points[-1][0], math.log(course.needed)
    if not cases:
        return None
    leads = [-max(down, 0) if down > up or down >= bar else max(up, 0) for _, up, down in course.points]
    top, bottom = max(bar, *leads), min(-bar, *leads)
    room = (top - bottom) * 0.17  # for the thresholds' labels

    def y(lead: float) -> float:
        return round(100 * (top + room - lead) / (top - bottom + 2 * room), 2)

    def x(count: int) -> float:
        return round(1 + 97 * count / cases, 2)

    line = [(x(point[0]), y(lead)) for point, lead in zip(course.points, leads, strict=True)]
    return TrialPlot(line, y(bar), y(0), y(-bar), x(course.resumed_at) if course.resumed_at else None, cases)
