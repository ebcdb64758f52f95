"""Asking a model, or the owner's command in its place: with instructions from files, and users' words as data."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from strop.core.diagnose.prompt_context import for_a_model
from strop.core.validation import problems
from strop.core.values import Json, digest
from strop.engine.ports import CaseRunner, Session
from strop.errors import RepairError, StropError, UnusableReplyError

Step = Literal["analysis", "judge", "mechanic"]
Reply = TypeVar("Reply", bound=BaseModel)


@cache
def instructions(*names: str) -> str:
    folder = resources.files("strop.engine") / "prompts"
    return "\n\n".join((folder / f"{name}.md").read_text(encoding="utf-8").strip() for name in names)


def _json(value: Json) -> str:
    """No text in it can close the tag around it."""
    return json.dumps(value, ensure_ascii=False).replace("</", "<\\/")


def quoted(sections: Mapping[str, Json]) -> str:
    """Each section as JSON in a tag of its own, a list with one item to a line. Empty ones are left out."""
    bodies = {
        name: "\n".join(map(_json, value)) if isinstance(value, list) and _are_rows(value) else _json(value)
        for name, value in sections.items()
        if value not in (None, [], {})
    }
    return "\n\n".join(f'<data name="{name}">\n{body}\n</data>' for name, body in bodies.items())


def _are_rows(items: list[Json]) -> bool:
    return all(isinstance(item, dict) for item in items)


def listing(source: list[dict[str, str]]) -> str:
    """Files stand as they are, so that a model can copy from them exactly."""
    return "\n\n".join(
        f"<file path={_json(file['path'])} kind={_json(file['kind'])}>\n{file['text'].removesuffix(chr(10))}\n</file>"
        for file in source
    )


async def ask(
    session: Session,
    step: Step,
    task: dict[str, Json],
    schema: type[Reply],
    check: Callable[[Reply], Awaitable[None]],
    *,
    model: str,
    guides: Sequence[str] = (),
    salt: str = "",
) -> Reply:
    """`check` may raise RepairError, and whoever answered gets one more try."""
    try:
        if command := getattr(session.runner.manifest.propose, step):
            return await _ask_command(session.runner, step, command, task, schema, check)
        assert session.model
        task = task if step == "judge" else for_a_model(task, cites=step == "analysis")
        # The source comes first: it is the same in every call of a cycle, so it can be cached.
        blocks = [listing(task.get("source", [])), quoted({k: v for k, v in task.items() if k != "source"})]
        acts = any(name.endswith("_actions") for failure in task["failures"] for name in failure)
        parts = ["actions"] * acts + ["problems"] * ("known_problems" in task)
        system = instructions(step, "data", *parts, *(f"kinds/{guide}" for guide in guides))
        return await session.model.ask(model, system, [*filter(None, blocks)], schema, check=check, salt=salt)
    except RepairError as error:
        raise UnusableReplyError(f"the {step}'s reply was refused, after one repair: {error}") from None
    except UnusableReplyError as error:
        raise UnusableReplyError(f"the {step} gave no usable reply: {error}") from None


async def _ask_command(
    runner: CaseRunner,
    step: Step,
    command: Sequence[str],
    task: dict[str, Json],
    schema: type[Reply],
    check: Callable[[Reply], Awaitable[None]],
) -> Reply:
    async def attempt(fault: str | None) -> Reply:
        request = task | {"schema": schema.model_json_schema(), "fault": fault}
        finished = await runner.command(command, stdin=request, run=digest(step, request))
        if not finished.ok:
            raise StropError(f"`propose.{step}` failed: {finished.error}")
        try:
            reply = schema.model_validate(json.loads(finished.output))
        except ValidationError as error:
            raise RepairError(" ".join(problems(schema, error))) from None
        except ValueError:
            raise RepairError("It should print one JSON object, and nothing else.") from None
        await check(reply)
        return reply

    try:
        return await attempt(None)
    except RepairError as error:
        return await attempt(str(error))
