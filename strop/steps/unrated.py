"""Finding out whether an agent's scorer can judge a run that nobody rated."""

from collections.abc import Sequence
from dataclasses import replace

from strop.core.agent.manifest import Manifest
from strop.core.feedback.cases import Case
from strop.core.messages import Ref
from strop.core.trial import sampling
from strop.core.trial.scoring import ScorerError
from strop.core.values import Json
from strop.llm.errors import OverBudgetError
from strop.steps.site import Site
from strop.store import snapshots


async def can_judge(site: Site, ref: Ref, base: str, manifest: Manifest, unseen: Sequence[Case], account: str) -> bool:
    """An owner's scorer is shown a few real answers, the same ones on the wrong inputs, and empty ones."""
    # The oldest, so that a trial which is taken up again comes to the same view.
    oldest = sorted((case for case in unseen if case.unrated), key=lambda case: case.seq)[: sampling.PROBES]
    if not manifest.scorer_file or not oldest:
        return manifest.scorer == "judge"
    real = [case.output for case in oldest]
    answers = {"real": real, "swapped": real[1:] + real[:1], "empty": [type(answer)() for answer in real]}
    async with site.open(ref, await snapshots.load(site.pool, ref.workspace, base), account) as counsel:

        async def score(case: Case, answer: Json, name: str) -> float | None:
            try:
                return await counsel.bench.score(replace(case, source="feedback"), answer, f"probe/{name}")
            except (ScorerError, OverBudgetError):
                return None

        scores = [
            [await score(case, answer, name) for case, answer in zip(oldest, given, strict=True)]
            for name, given in answers.items()
        ]
    return sampling.tells_apart(*scores)
