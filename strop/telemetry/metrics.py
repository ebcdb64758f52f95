"""Every metric, and Prometheus's text format."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(frozen=True)
class Metric:
    name: str
    help: str
    labels: tuple[str, ...] = ()  # beyond the workspace and the agent
    unit: str = ""
    counter: bool = True

    @property
    def in_prometheus(self) -> str:
        """The name that a collector would give it there."""
        return self.name.replace(".", "_") + ("_seconds" if self.unit == "s" else "") + "_total" * self.counter


class Sample(NamedTuple):
    metric: Metric
    labels: dict[str, str]
    value: float


METRICS = {
    metric.name.removeprefix("strop."): metric
    for metric in (
        Metric("strop.runs", "Runs stored."),
        Metric("strop.runs.crashed", "Runs stored that have an error."),
        Metric("strop.feedback", "Feedback items stored."),
        Metric("strop.cycles.started", "Cycles started."),
        Metric("strop.cycles.ended", "Cycles ended.", ("outcome",)),
        Metric("strop.cycles.duration", "Time that ended cycles took, with their waits.", ("outcome",), "s"),
        Metric("strop.verdicts", "Verdicts of trials.", ("trial", "verdict")),
        Metric("strop.publishes", "Versions published.", ("source",)),
        Metric("strop.reverts", "Versions reverted.", ("by",)),
        Metric("strop.model.calls", "Calls to models, by Strop and in trials.", ("model",)),
        Metric("strop.model.tokens", "Tokens of those calls.", ("model", "type")),
        Metric("strop.model.dollars", "List price of those calls, where it is known.", ("model",)),
        Metric("strop.cycles.open", "Cycles that are queued, running or waiting.", ("state",), counter=False),
        Metric("strop.feedback.unread", "Feedback that the workflow has yet to read.", counter=False),
        Metric("strop.feedback.unread.age", "Age of the oldest unread feedback.", unit="s", counter=False),
        Metric("strop.outbox.age", "Age of the oldest wake that is not yet sent.", unit="s", counter=False),
        Metric("strop.errands.age", "Age of the oldest undelivered announcement or deploy.", unit="s", counter=False),
        Metric("strop.task_queue.backlog", "Tasks that wait for a worker.", counter=False),
        Metric("strop.task_queue.age", "Wait of the oldest of those tasks.", unit="s", counter=False),
        Metric("strop.temporal.up", "Whether Temporal answered.", counter=False),
    )
}

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def as_prometheus(samples: Iterable[Sample]) -> str:
    grouped: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        grouped[sample.metric.name].append(sample)
    lines = []
    for metric in METRICS.values():
        name = metric.in_prometheus
        lines += [f"# HELP {name} {metric.help}", f"# TYPE {name} {'counter' if metric.counter else 'gauge'}"]
        for _, labels, value in grouped[metric.name]:
            named = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in labels.items())
            lines.append(f"{name}{{{named}}} {value:.15g}" if named else f"{name} {value:.15g}")
    return "\n".join(lines) + "\n"
