"""Finding the failures that nobody reports. What is found is suspected, and is never taken for a person's rating."""

from dataclasses import dataclass
from typing import Literal

from strop.core.feedback.items import PASS_MARK

Whose = Literal["rule", "model"]


@dataclass(frozen=True)
class Suspicion:
    """What the rules and the judge made of one run."""

    run: str
    signs: tuple[str, ...] = ()
    drawn: bool = False  # the lottery chose it, knowing nothing of how it went
    score: float | None = None  # the judge's
    reason: str | None = None
    rated: bool = False  # feedback has said how it went, which overrules both

    @property
    def by(self) -> Whose | None:
        """Who suspects it, if anyone does."""
        if self.rated:
            return None
        if self.score is not None and self.score < PASS_MARK:
            return "model"
        return "rule" if self.signs else None
