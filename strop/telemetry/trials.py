"""Spans for the runs of a case in the sandbox, in OpenTelemetry's GenAI conventions."""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from strop.core.feedback.cases import Case
from strop.core.trial.scoring import Scored
from strop.core.values import Json
from strop.telemetry import spans

MOST_CASES = 50  # in one attempt of an activity


def message(role: str, value: Json, **more: Json) -> dict[str, Json]:
    return {"role": role, "parts": [{"type": "text", "content": spans.content(value) or ""}], **more}


def _messages(role: str, value: Json, **more: Json) -> str | None:
    return None if spans.content(value) is None else json.dumps([message(role, value, **more)])


class Runs:
    """A run's span is kept open until it has its score, though it lasts only as long as the run."""

    def __init__(self, agent: str, case: Case) -> None:
        self._agent = agent
        self._case = case
        self._spans: dict[str, spans.Span] = {}

    def of(self, snapshot: str) -> AbstractContextManager[spans.Span]:
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": self._agent,
            "gen_ai.agent.version": snapshot,
            "strop.case": self._case.id,
        }
        self._spans[snapshot] = spans.begin(f"invoke_agent {self._agent}", attributes)
        return self._spans[snapshot].running()

    def scored(self, scores: Mapping[str, Scored]) -> None:
        for snapshot, scored in scores.items():
            if not (span := self._spans[snapshot]).recording:
                continue
            span.set(
                {
                    "gen_ai.input.messages": _messages("user", self._case.input),
                    "gen_ai.output.messages": _messages("assistant", scored.output, finish_reason="stop"),
                    "strop.tokens": scored.tokens,
                }
            )
            if scored.error:
                span.fail("AgentError", scored.error)
            result = {
                "gen_ai.evaluation.name": "score",
                "gen_ai.evaluation.score.value": None if scored.score is None else float(scored.score),
                "gen_ai.evaluation.explanation": spans.content(scored.scorer_error),
                "error.type": "ScorerError" if scored.scorer_error else None,
            }
            span.event("gen_ai.evaluation.result", result)

    def end(self) -> None:
        for span in self._spans.values():
            span.end()


@contextmanager
def trying(agent: str, case: Case) -> Iterator[Runs]:
    """Past MOST_CASES a case is only counted, and neither it nor its calls to models get spans."""
    place, runs = spans.here(), Runs(agent, case)
    place.counts["cases"] += 1
    with spans.within(muted=place.counts["cases"] > MOST_CASES), spans.span("case", {"strop.case": case.id}):
        try:
            yield runs
        finally:
            runs.end()
