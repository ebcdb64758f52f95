"""The kinds of value in `strop.toml`, each with the error that names its fix."""

import re
from posixpath import normpath
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from strop.core import durations
from strop.core.agent.snapshot import stays_inside

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
NAME_RULE = "takes up to 64 letters, digits, dots, hyphens and underscores, and starts with a letter or digit."
MOST_DOUBLE_STARS = 3
SSH_ADDRESS = re.compile(
    r"(?:ssh://(?:\w[\w.-]*@)?(?P<host>\w[\w.-]*(?::\d+)?)/|\w[\w.-]*@(?P<short>\w[\w.-]*):)[\w/~][\w./~-]*", re.ASCII
)

Kind = Literal["examples", "parameters", "prompt", "skill", "rules", "knowledge", "tools", "code", "graph"]


def _name(text: str) -> str:
    if not NAME.fullmatch(text):
        raise ValueError(f"cannot be {text!r}. A name {NAME_RULE}")
    return text


def _path(text: str) -> str:
    path = normpath(text.replace("\\", "/"))
    if not stays_inside(path):
        raise ValueError(f"cannot be {text!r}. Give a path inside the agent's folder, relative to it.")
    if path.count("**") > MOST_DOUBLE_STARS:
        raise ValueError(f"cannot be {text!r}. A glob may hold `**` {MOST_DOUBLE_STARS} times.")
    return path


def _above(text: str) -> str:
    path = normpath(text.replace("\\", "/"))
    if path != "." and set(path.split("/")) != {".."}:
        raise ValueError(f'cannot be {text!r}. Name a folder above this file, relative to it: "../..".')
    return path


def function_name(text: str) -> str:
    path, _, name = text.rpartition(":")
    if not path.endswith(".py") or not name.isidentifier():
        raise ValueError(f'cannot be {text!r}. Name a Python file and a function in it: "agent.py:answer".')
    return f"{_path(path)}:{name}"


def _argv(value: object) -> object:
    if not value or not isinstance(value, list):
        raise ValueError('should be a list of the program and its arguments: ["python", "main.py"].')
    return value


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query or parts.fragment:
        raise ValueError('should be an address with no password in it, such as "http://127.0.0.1:8080".')
    return text.rstrip("/")


def _variable(text: str) -> str:
    if not (text.isascii() and text.isidentifier()):
        raise ValueError('names a variable, such as "ANTHROPIC_API_KEY". The key itself never goes in this file.')
    return text


def _secret_variable(text: str) -> str:
    if text.startswith("whsec_") or not (text.isascii() and text.isidentifier()):
        raise ValueError(
            'names a variable, such as "SLACK_WEBHOOK". What it holds is secret, and never goes in this file.'
        )
    return text


def _target_folder(text: str) -> str:
    path = normpath(text)
    if not (text.isprintable() and text.startswith(("/", "~/")) and path.startswith(("/", "~/")) and path.strip("/")):
        raise ValueError(f'cannot be {text!r}. Give a whole path where the worker runs, such as "/srv/router".')
    return path


def _pattern(text: str) -> str:
    try:
        matches_anything = re.search(text, "")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot be {text!r}, which is not a regular expression: {error}.") from None
    if matches_anything:
        raise ValueError(f"cannot be {text!r}, which matches an empty text. Give the words to look for.")
    return text


def _stand_in(value: object) -> object:
    """A graph stands in for a step through the SDK's runner, so from here on it is a command like any other."""
    return ["python", "-m", "strop.graph", _path(value)] if isinstance(value, str) else _argv(value)


Name = Annotated[str, AfterValidator(_name)]
Url = Annotated[str, AfterValidator(_url)]
Variable = Annotated[str, AfterValidator(_variable)]
SecretVariable = Annotated[str, AfterValidator(_secret_variable)]
StandIn = Annotated[list[str], BeforeValidator(_stand_in)]
Path = Annotated[str, AfterValidator(_path)]
TargetFolder = Annotated[str, AfterValidator(_target_folder)]
Pattern = Annotated[str, AfterValidator(_pattern)]
Above = Annotated[str, AfterValidator(_above)]
Function = Annotated[str, AfterValidator(function_name)]
Command = Annotated[list[str], BeforeValidator(_argv)]
Duration = Annotated[float, BeforeValidator(durations.seconds)]
Count = Annotated[int, Field(ge=1, le=10**9)]
