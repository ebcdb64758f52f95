"""The judge: a model that grades or compares answers against the agent's rubric."""

import asyncio
import re
from collections.abc import Collection
from typing import Literal, TypeVar

from pydantic import BaseModel, Field

from strop.core.agent.manifest import Manifest
from strop.core.agent.prompts_in_code import separated
from strop.core.agent.snapshot import Files
from strop.core.diagnose.prompt_context import cut, kinds_by_file
from strop.core.feedback.cases import Case
from strop.core.feedback.items import Run
from strop.core.images import Attachments, Image
from strop.core.safety.masking import mask_apart
from strop.core.trial.actions import FIELDS
from strop.core.trial.judge_record import rubric_of
from strop.core.trial.scoring import ScorerError
from strop.core.values import Json
from strop.engine.ports import Model
from strop.engine.prompting import instructions, quoted
from strop.errors import UnusableReplyError

LONGEST = 40_000  # characters of a value that the judge is shown
BACKGROUND = (
    *("context", "contexts", "retrieved_contexts", "retrieval_context", "reference_contexts", "documents"),
    *("reference", "references", "ground_truth", "ground_truths", "alternatives", "choices", "criteria"),
)
_OWN_SECTIONS = ("input", "complaint", "expected", "answer", "first", "second", "side_effects", "output", "score")
_OF_A_CALL = {"name", "arguments", "result", "error"}
_INSTRUCTIONS = ("prompt", "rules", "knowledge", "skill")

Reply = TypeVar("Reply", bound=BaseModel)


class Grade(BaseModel):
    explanation: str
    score: float = Field(ge=0, le=1)


class Comparison(BaseModel):
    explanation: str
    winner: Literal["first", "second", "tie"]


def background(case: Case, rubric: str) -> dict[str, Json]:
    """Other fields of a case may hold an old answer or a rating, so they are shown only if the rubric names them."""
    named = {*BACKGROUND, *re.findall(r"\w+", rubric.lower())} - {*FIELDS, *_OWN_SECTIONS}
    return {"input": case.input} | {name: value for name, value in case.extra.items() if name.lower() in named}


def prepared(
    sections: dict[str, Json], authors: Collection[str], longest: int = LONGEST
) -> tuple[dict[str, Json], list[Image]]:
    """The sections are masked together, so that a detail has one label in all of them."""
    attached, given = Attachments(), {name: value for name, value in sections.items() if value is not None}
    masked = mask_apart(attached.take(list(given.values())), authors)
    return {name: cut(value, longest) for name, value in zip(given, masked, strict=True)}, attached.images


class Judge:
    """The `judge` scorer: a model grades answers against the agent's rubric."""

    def __init__(self, model: Model, manifest: Manifest) -> None:
        self._model, self._manifest = model, manifest
        self._rubric = rubric_of(manifest)

    async def grade(self, case: Case, output: Json) -> Grade:
        return await self._ask("grade", Grade, case, expected=case.expected, answer=output)

    async def compare(self, case: Case, one: Json, other: Json) -> tuple[Grade, Grade]:
        """The winner gets 1 and the loser 0. A judge that only likes a position gives each a half.

        A win in one order and a tie in the other is often that liking too, and so counts as a quarter of a win.
        """
        if one == other:
            return Grade(explanation="", score=0.5), Grade(explanation="", score=0.5)
        ahead, behind = await asyncio.gather(
            self._ask("compare", Comparison, case, first=one, second=other),
            self._ask("compare", Comparison, case, first=other, second=one),
        )
        points = {"first": 1.0, "tie": 0.5, "second": 0.0}
        lead = points[ahead.winner] - points[behind.winner]
        share = (1 + lead * abs(lead)) / 2
        mine, theirs = (f"As the first of two answers: {each.explanation}" for each in (ahead, behind))
        return Grade(explanation=mine, score=share), Grade(explanation=theirs, score=1 - share)

    async def read_run(self, run: Run, files: Files) -> Grade:
        """Grade a run that nobody has rated, given its version's files. Raises ScorerError."""
        calls = [call.model_dump(include=_OF_A_CALL, exclude_none=True) for call in run.tool_calls or ()]
        kinds, texts = kinds_by_file(self._manifest, files), separated(self._manifest, files)
        told = {path: texts[path].text for path, kind in kinds.items() if kind in _INSTRUCTIONS}
        shown = {"instructions": told or None, "documents": run.documents, "tool_calls": calls, "answer": run.output}
        return await self._ask("scan", Grade, Case(run.id, run.input), **shown, error=run.error)

    async def _ask(self, prompt: str, schema: type[Reply], case: Case, **answers: Json) -> Reply:
        sections = background(case, self._rubric) | {"complaint": case.comment, **answers}
        masked, images = prepared(sections, case.authors)
        blocks: list[str | Image] = []
        for number, image in enumerate(images, 1):
            blocks += [f"[image {number}]:", image]
        system = f"{instructions(prompt, 'background', 'data')}\n\nThe rubric:\n{self._rubric}"
        try:
            return await self._model.ask("judge", system, [*blocks, quoted(masked)], schema, max_tokens=4_000)
        except UnusableReplyError as error:
            raise ScorerError(f"the judge gave no usable reply: {error}") from None
