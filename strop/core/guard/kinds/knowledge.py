"""Facts. A model may write one down only if a trusted author's correction states it."""

from collections.abc import Sequence

from pydantic import Field

from strop.core.diagnose.diagnosis import Failure
from strop.core.guard.kinds.text import TextEdit


class FactEdit(TextEdit):
    cites: str = Field(description="The id of the trusted failure whose correction states this fact.")


def source_of(edit: FactEdit, failures: Sequence[Failure]) -> Failure | None:
    cited = (failure for failure in failures if len(edit.cites) >= 8 and failure.id.startswith(edit.cites))
    return next((failure for failure in cited if failure.trusted), None)
