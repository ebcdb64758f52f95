"""JSON, YAML and TOML files as JSON values."""

import json
from collections.abc import Iterator
from itertools import count
from posixpath import splitext
from typing import Literal

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.scanner import Scanner

from strop.core.agent.patch import Change
from strop.core.agent.snapshot import File
from strop.core.guard.kinds.base import GuardError
from strop.core.guard.kinds.text import text_of
from strop.core.safety.nesting import load_toml
from strop.core.values import MAX_DEPTH, Json
from strop.errors import InputError

Format = Literal["JSON", "YAML", "TOML"]

_SUFFIXES: dict[str, Format] = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}
_MOST_VALUES = 500_000  # a few lines of YAML aliases can stand for billions


class _Constructor(SafeConstructor):
    """Reads an application's own tag, such as `!env KEY`, as a table of one key: {"!env": "KEY"}."""

    def tagged(self, node: Node) -> Json:
        if isinstance(node, MappingNode):
            return {node.tag: self.construct_mapping(node, deep=True)}
        return {node.tag: self.construct_sequence(node, deep=True) if isinstance(node, SequenceNode) else node.value}


_Constructor.add_constructor(None, _Constructor.tagged)


class _Scanner(Scanner):
    """Each open bracket is looked at again for every later token, so a deep file must be refused early."""

    def fetch_flow_collection_start(self, *arguments: Json, **options: Json) -> None:
        if self.flow_level > MAX_DEPTH:
            raise ValueError("it is nested too deep")
        super().fetch_flow_collection_start(*arguments, **options)


def format_of(path: str) -> Format | None:
    return _SUFFIXES.get(splitext(path)[1].lower())


def load(file: File, path: str) -> Json:
    if not (form := format_of(path)):
        raise InputError(f"{path} is not named as a JSON, YAML or TOML file.")
    try:
        return parse(text_of(file), form)
    except ValueError as error:
        raise InputError(f"{path} is not valid {form}: {error}.") from None


def parse(text: str, form: Format) -> Json:
    """Raises ValueError, with the line where the parser gives one. Several YAML documents make a list."""
    try:
        if form == "YAML":
            reader = YAML(typ="safe", pure=True)
            reader.Constructor, reader.Scanner = _Constructor, _Scanner
            documents = list(reader.load_all(text)) or [None]
            value = documents if len(documents) > 1 else documents[0]
        else:
            value = json.loads(text, parse_constant=_no_constant) if form == "JSON" else load_toml(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: {error.msg}") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise ValueError(f"line {mark.line + 1 if mark else 1}: {error.problem or error.context}") from None
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    except (YAMLError, TypeError, KeyError, AssertionError) as error:  # ruamel lets the last three through
        raise ValueError(str(error).partition("\n")[0]) from None
    return _plain(value, 0, count())


def _no_constant(word: str) -> None:
    raise ValueError(f"{word} is not a JSON number")


def _plain(value: object, depth: int, seen: Iterator[int]) -> Json:
    if depth > MAX_DEPTH or next(seen) > _MOST_VALUES:
        raise ValueError("it is nested too deep, or holds too many values")
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1, seen) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1, seen) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def both_sides(change: Change) -> tuple[Json, Json] | None:
    """The values before and after, an absent file being `{}`. None if the file never was in a known format."""
    if not format_of(change.path):
        return None
    try:
        before = load(change.before, change.path) if change.before else {}
    except InputError:
        return None
    try:
        return before, load(change.after, change.path) if change.after else {}
    except InputError as error:
        raise GuardError(f"after the patch, {str(error).removesuffix('.')}") from None
