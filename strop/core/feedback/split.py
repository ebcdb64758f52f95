"""Placing new inputs on a side of the split, each conversation whole."""

from dataclasses import dataclass, field, replace

from strop.core.feedback.cases import Case, new_case
from strop.core.feedback.conversations import opening
from strop.core.values import Json


def ties(case_input: Json, conversation: str | None) -> tuple[list[str], list[str]]:
    """The names whose side an input must take, the strongest first, and those that it gives its side to.

    Conversations with ids of their own may open alike and still part, or all that begin with "hi" would be one.
    """
    start = opening(case_input)
    anyones, nameless = ([f"opening {start}"], [f"opening with no id {start}"]) if start else ([], [])
    if conversation:
        return [f"id {conversation}", *nameless], [f"id {conversation}", *anyones]
    return nameless + anyones, nameless + anyones


@dataclass
class Split:
    cases: int = 0
    sampled: int = 0  # how many of them began as unrated runs
    sides: dict[str, bool] = field(default_factory=dict)  # whether each of `ties` is held out

    def place(
        self,
        known: Case | None,
        case_input: Json,
        conversation: str | None = None,
        *,
        study: bool = False,
        unrated: bool = False,
    ) -> Case:
        """The case for this input. One that is `known` stays where it is, and draws its conversation there."""
        follows, leads = ties(case_input, conversation)
        case = known
        if case is None:
            self.cases += 1
            self.sampled += unrated
            # Unrated runs are many, and would use up the even split that the few complaints need.
            case = new_case(case_input, self.cases - self.sampled, study=study, unrated=unrated)
            side = next((self.sides[name] for name in follows if name in self.sides), case.held_out)
            case = replace(case, seq=self.cases, held_out=side, retired=True)  # until something is said of it
        for name in leads:
            self.sides.setdefault(name, case.held_out)
        return case
