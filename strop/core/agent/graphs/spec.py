"""What a graph file holds."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from strop.core.agent.graphs.templates import look_up, references
from strop.core.values import Json, as_text

_TESTS = {"equals", "not_equals", "contains", "above", "below"}
_FOR_MODELS = {"system", "model", "format", "reply_schema", "max_tokens"}


def listed(value: Json) -> Json:
    """One text stands for a list of one."""
    return [value] if isinstance(value, str) else value


Texts = Annotated[list[str], BeforeValidator(listed)]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Route(Part):
    """Where to go if a value passes every test given. With no test, the value must be true or not empty."""

    when: str
    to: Texts
    equals: Json = None
    not_equals: Json = None
    contains: str | None = None
    above: float | None = None
    below: float | None = None
    times: Annotated[int, Field(ge=1)] | None = None

    def holds(self, values: Mapping[str, Json]) -> bool:
        value, given = look_up(self.when, values), self.model_fields_set & _TESTS
        if not given:
            return bool(value)
        number = _number(value)
        return (
            ("equals" not in given or _loose(value) == _loose(self.equals))
            and ("not_equals" not in given or _loose(value) != _loose(self.not_equals))
            and (self.contains is None or (value is not None and self.contains.casefold() in _loose(value)))
            and (self.above is None or number > self.above)
            and (self.below is None or number < self.below)
        )


def _loose(value: Json) -> str:
    """Models are careless of case and padding, and of the difference between 1 and 1.0."""
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value).strip().casefold()


def _number(value: Json) -> float:
    try:
        return float(as_text(value))
    except ValueError:
        return float("nan")  # which is neither above nor below anything


class Node(Part):
    description: str = ""
    prompt: Texts | None = None  # a list is one text, line by line, so that a long one gives small diffs
    system: Texts = Field(default=[])
    model: str = "default"
    format: Literal["text", "json"] = "text"
    reply_schema: dict[str, Json] | None = None
    max_tokens: Annotated[int, Field(ge=1, le=128_000)] = 4_096
    tool: str | None = None
    args: dict[str, Json] = Field(default={})
    memory: Texts = Field(default=[])
    routes: list[Route] = Field(default=[])
    next: Texts = Field(default=[])
    fallback: str | None = None

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if bool(self.tool) == any(self.prompt or ()):
            raise ValueError("needs either a `prompt`, to call a model, or a `tool`.")
        if stray := self.model_fields_set & (_FOR_MODELS if self.tool else {"args"}):
            raise ValueError(f"is a {'tool' if self.tool else 'model'} node, which takes no `{min(stray)}`.")
        return self

    @property
    def gives_json(self) -> bool:
        return self.format == "json" or self.reply_schema is not None

    @property
    def targets(self) -> list[str]:
        routed = [name for route in self.routes for name in route.to]
        return [*self.next, *routed, *([self.fallback] if self.fallback else [])]

    @property
    def reads(self) -> Iterator[str]:
        return references([self.prompt, self.system, self.args])


class Spec(Part):
    description: str = ""
    start: Annotated[Texts, Field(min_length=1)]
    nodes: dict[str, Node]
    output: Json = None
    max_steps: Annotated[int, Field(ge=1, le=1_000)] = 25

    @property
    def ends(self) -> set[str]:
        """The nodes at which a branch can stop."""
        return {name for name, node in self.nodes.items() if not node.next or not all(way.to for way in node.routes)}

    @property
    def tools(self) -> set[str]:
        return {node.tool for node in self.nodes.values() if node.tool}

    @property
    def tasks(self) -> set[str]:
        return {node.model for node in self.nodes.values() if not node.tool}
