"""Ranking skills for a text: by meaning where an embedding model is at hand, and else by words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from strop.core.agent.skills import Skill, lexical_scores, named
from strop.core.values import Json, as_text
from strop.skills.embeddings import Embedder, embedder

LONGEST_QUERY = 4_000


@dataclass(frozen=True)
class Ranking:
    method: Literal["embeddings", "lexical"]
    detail: str  # the model, or why there is none
    scored: list[tuple[Skill, float]]  # the best first

    @property
    def how(self) -> str:
        return f"{'lexical search' if self.method == 'lexical' else 'embeddings'} ({self.detail})"


def rank(skills: Sequence[Skill], text: str) -> Ranking:
    model, text = embedder(), text[:LONGEST_QUERY]
    scores = lexical_scores(skills, text) if isinstance(model, str) else [_closeness(model, s, text) for s in skills]
    scored = sorted(zip(skills, scores, strict=True), key=lambda pair: -pair[1])
    return Ranking("lexical", model, scored) if isinstance(model, str) else Ranking("embeddings", model.source, scored)


def _closeness(model: Embedder, skill: Skill, text: str) -> float:
    """Half is the description. The rest is the nearest passage, for what the description leaves unsaid."""
    similarities = [model.similarity(text, passage) for passage in skill.passages]
    return (similarities[0] + max(similarities)) / 2


def pick(skills: Sequence[Skill], text: str) -> Skill:
    return skills[0] if len(skills) == 1 else rank(skills, text).scored[0][0]


def behind(skills: Sequence[Skill], key: str | None, asked: Json, answered: Json) -> tuple[Skill, str]:
    """The skill behind a result, and how it was found. The request says more about that than the answer does."""
    if len(skills) == 1:
        return skills[0], "the only skill"
    if skill := named(skills, key):
        return skill, "named by its key"
    ranking = rank(skills, as_text(answered if asked is None else asked))
    return ranking.scored[0][0], f"found by {ranking.how}"
