"""What most commands share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strop.core.values import Json
from strop.errors import InputError

if TYPE_CHECKING:
    from strop.client.api import Api

AgentName = Annotated[str, typer.Argument(metavar="AGENT", help="The agent's name.", show_default=False)]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The agent's folder, which holds strop.toml.")]


def connect() -> "Api":
    from strop.client.api import Api

    return Api.from_environment()


def version_number(text: str) -> int:
    """People write both 3 and v3."""
    digits = str(text).lower().removeprefix("v")
    if not (digits.isascii() and digits.isdigit()) or len(digits) > 9:
        raise typer.BadParameter(f"{text!r} is not a version. Write 3 or v3.")
    return int(digits)


Version = Annotated[int | None, typer.Option(metavar="N", parser=version_number, help="Default: the live one.")]


def text_or_json(name: str, text: str | None, as_json: str | None) -> Json:
    """The value of a pair of options such as --expected and --expected-json."""
    if as_json is None:
        return text
    if text is not None:
        raise InputError(f"Give --{name} or --{name}-json, not both.")
    try:
        return json.loads(as_json)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--{name}-json is not JSON: {error}. For plain text use --{name}.") from None
