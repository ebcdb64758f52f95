"""What production tells Strop: runs, and feedback about them."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from strop.core.trial.actions import FIELDS, Actions, read_list
from strop.core.validation import problems
from strop.core.values import Json, storable
from strop.errors import InputError

PASS_MARK = 0.5
MAX_LABEL = 300
FORMERLY = "strop:formerly"  # in an import, what release 0.1.0 stored from the same row


def _label(value: Any) -> Any:
    """Ids and keys often are numbers in the sender's own tables."""
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and "\0" in value:
        raise ValueError("holds a NUL character.")
    return storable(value) or None if isinstance(value, str) else value


def _prose(value: Any) -> Any:
    return storable(value).replace("\0", "\ufffd") if isinstance(value, str) else value


Value = Annotated[Json, AfterValidator(lambda value: storable(value))]
Label = Annotated[Annotated[str, Field(max_length=MAX_LABEL)] | None, BeforeValidator(_label)]
RunId = Annotated[str, Field(min_length=1, max_length=MAX_LABEL), BeforeValidator(_label)]
Prose = Annotated[str | None, BeforeValidator(_prose)]
ActionList = Annotated[list[Json] | None, BeforeValidator(read_list)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# Why a run was put before its rater: it looked like a failure, a trial needed it, or it was the newest of the rest.
Picked = Literal["suspected", "for_proposal", "in_turn"]


class Item(BaseModel, extra="forbid"):
    """In every item, a null field is the same as an absent one."""


class Raised(Item):
    type: str
    args: Annotated[list[Json], AfterValidator(lambda value: storable(value))] = Field(default=[])


class ToolCall(Item):
    """One call of a tool, as `strop.recording` gathers it."""

    name: Annotated[str, Field(min_length=1, max_length=MAX_LABEL), BeforeValidator(_label)]
    arguments: Annotated[dict[str, Json], AfterValidator(lambda value: storable(value))] = Field(default={})
    result: Value = None
    error: Raised | None = None
    side_effects: bool | None = None
    from_span: bool | None = None  # so its result was text, whatever the tool returned
    lost: bool | None = None  # it ended in nothing that could be kept


class Feedback(Item):
    id: Label = None
    run: Label = None
    input: Value = None
    output: Value = None
    expected: Value = None
    score: Annotated[Amount, Field(le=1)] | None = None
    comment: Prose = None
    author: Label = None
    key: Label = None
    critical: bool | None = None
    replaces: Label = None
    conversation: Label = None
    expected_actions: ActionList = None
    forbidden_actions: ActionList = None
    rater_kind: Literal["person", "model", "rule"] | None = None  # a person, unless it says otherwise
    picked_as: Picked | None = None

    @property
    def is_selected(self) -> bool:
        """Its run was picked for how it went, so it enters no share of traffic, harm test or judge's record."""
        return self.picked_as in ("suspected", "for_proposal")

    @property
    def actions(self) -> Actions:
        return Actions(self.expected_actions, self.forbidden_actions)

    @property
    def corrects(self) -> bool:
        """Whether it says what the agent should have answered or done."""
        return self.expected is not None or bool(self.actions)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        ungraded = self.score is None and not self.corrects and not self.comment
        if ungraded and self.output is None and not self.replaces:
            raise ValueError("Feedback needs a `score`, an `expected` answer or a `comment`, or an `output` to grade.")
        if self.replaces and self.replaces == self.id:
            raise ValueError("Feedback cannot replace itself. Give the correction an `id` of its own.")
        return self


class Run(Item):
    id: RunId
    version: Annotated[int, Field(ge=0, lt=2**31)] | None = None  # 0 for a fallback; absent for the live one
    input: Value = None
    output: Value = None
    error: Prose = None
    seconds: Amount | None = None
    cost: Amount | None = None
    tokens: Amount | None = None
    metrics: dict[Annotated[str, BeforeValidator(_label)], Annotated[float, Field(gt=-1e100, lt=1e100)]] | None = None
    documents: Value = None
    revision: Annotated[int, Field(ge=1, lt=2**31)] | None = None  # of the routing that picked its version
    used_version: bool | None = None  # whether it read a file or a prompt of its version; absent if unknown
    steps: Value = None
    tool_calls: list[ToolCall] | None = None
    subject: Label = None
    conversation: Label = None
    key: Label = None


def with_tool_calls(steps: Json, tool_calls: list[Json] | None) -> Json:
    """A run's steps for the analysis."""
    if not tool_calls:
        return steps
    own = steps if isinstance(steps, list) else [] if steps is None else [steps]
    # A run from OpenTelemetry lists its tool spans among its steps already.
    listed = [(step.get("name"), step.get("arguments")) for step in own if isinstance(step, dict) and "result" in step]
    calls = [call | {"name": f"tool {call['name']}"} for call in tool_calls]
    return own + [call for call in calls if (call["name"], call.get("arguments")) not in listed]


class SuiteCase(BaseModel):
    """A case as its owner writes it. Further fields are kept for the scorer, its lists of actions among them."""

    model_config = ConfigDict(extra="allow")

    input: Value
    expected: Value = None
    critical: bool = False
    key: Label = None
    conversation: Label = None
    tool_calls: list[ToolCall] | None = None

    @property
    def labelled(self) -> bool:
        return self.expected is not None or any(getattr(self, name, None) is not None for name in FIELDS)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.input is None:
            raise ValueError("`input` is empty.")
        self.__pydantic_extra__ = storable(self.model_extra)
        return self


Parsed = TypeVar("Parsed", bound=BaseModel)


def parse(model: type[Parsed], raw: Json, where: str = "") -> Parsed:
    """Validate one item. `where` names its place in the sender's terms, such as "cases.jsonl, line 3"."""
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        raise InputError((f"{where}: " if where else "") + " ".join(problems(model, error))) from None
