"""Where the parts of a trial's plot go."""

import math
from dataclasses import dataclass

from strop.core.trial.course import Course


@dataclass(frozen=True)
class Plot:
    """In percent of the plot's width and height, from the top left."""

    line: list[tuple[float, float]]
    better: float
    even: float
    worse: float
    resumed: float | None
    cases: int


def plot(course: Course) -> Plot | None:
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
    return Plot(line, y(bar), y(0), y(-bar), x(course.resumed_at) if course.resumed_at else None, cases)
