"""Skills: prompts, with front matter in SKILL.md that decides whether the skill loads and what it may do."""

import re

from strop.core.agent.manifest import Manifest
from strop.core.agent.patch import Change
from strop.core.guard.kinds import formats, prompt
from strop.core.guard.kinds.base import GuardError
from strop.core.guard.kinds.text import text_of
from strop.core.values import Json

_FRONT = re.compile(r"---[ \t]*(\n.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"^([\w-]+):(.*(?:\n[ \t-].*)*)", re.MULTILINE)
_NAME = re.compile(r"[a-z0-9]+(?:-[a-z0-9]+)*")
_TOOL = re.compile(r"[^\s,()\[\]\"']+(?:\([^)]*\))?")
_KEYS = ("name", "description", "license", "compatibility", "metadata", "allowed-tools")
MOST_FRONT_MATTER = 16_000  # characters. YAML is slow to read, and a library has many.
_MOST_NAME = 64
_MOST_DESCRIPTION = 1_024


def check(manifest: Manifest, change: Change) -> list[str]:
    prompt.check(manifest, change)
    *folders, name = change.path.split("/")
    if name.upper() != "SKILL.MD":
        return []
    folder = folders[-1] if folders else None  # a version does not know the name of the agent's own folder
    (old, was_broken), (new, broken) = (_front_matter(text_of(file)) for file in (change.before, change.after))
    if broken and (change.before is None or not was_broken or (old and not new)):
        raise GuardError(f"{change.path}: {broken}")
    # Real skills break the limits, so a fault counts only if it is the patch's.
    known = _faults(old, folder) if change.before else {}
    for rule, fault in _faults(new, folder).items():
        if rule not in known:
            raise GuardError(f"{change.path}: {fault}")
    if len(str(new.get("description"))) > max(len(str(old.get("description"))), _MOST_DESCRIPTION):
        raise GuardError(f"{change.path}: `description` would grow past {_MOST_DESCRIPTION:,} characters")
    if old and "name" not in known and old["name"] != new["name"]:
        raise GuardError(f"{change.path}: the patch renames the skill {old['name']}")
    return _concerns(change.path, old, new)


def split(text: str) -> tuple[dict[str, Json], str]:
    """The front matter's fields, if there are any, and the body."""
    fields, found = _front_matter(text)[0], _FRONT.match(text)
    return fields, text[found.end() :] if found and fields else text


def _front_matter(text: str) -> tuple[dict[str, Json], str | None]:
    """The fields, and what is wrong with them as YAML. Lenient loaders read such fields line by line."""
    if not (found := _FRONT.match(text)):
        return {}, "the file must start with front matter between two lines of ---"
    if len(found[1]) > MOST_FRONT_MATTER:
        return _line_by_line(found[1]), f"the front matter may hold {MOST_FRONT_MATTER:,} characters"
    try:
        fields = formats.parse(found[1], "YAML")
    except ValueError as error:
        lenient = _line_by_line(found[1])
        return lenient, f"the front matter is not valid YAML: {error}. Quote a value that holds a colon"
    return (fields, None) if isinstance(fields, dict) else ({}, "the front matter must hold `name` and `description`")


def _line_by_line(front: str) -> dict[str, Json]:
    return {key: value.strip() for key, value in _FIELD.findall(front)}


def _faults(fields: dict[str, Json], folder: str | None) -> dict[str, str]:
    name, description = fields.get("name"), fields.get("description")
    faults = {}
    if not isinstance(name, str) or not name:
        faults["no name"] = faults["name"] = "the front matter must hold `name`"
    elif len(name) > _MOST_NAME or not _NAME.fullmatch(name):
        faults["name"] = f"`name` takes up to {_MOST_NAME} lower-case letters, digits and single hyphens"
    if folder and name != folder:
        faults["folder"] = faults["name"] = faults.get("name", f"`name` must be the folder's name, {folder}")
    if not isinstance(description, str) or not description.strip():
        faults["description"] = "the front matter must hold `description`, as text"
    if not isinstance(fields.get("metadata", {}), dict):
        faults["metadata"] = "`metadata` must be a table of keys"
    return faults


def _concerns(path: str, old: dict[str, Json], new: dict[str, Json]) -> list[str]:
    before, after = _tools(old), _tools(new)
    concerns = []
    # `Bash` already covers `Bash(git:*)`.
    if wider := sorted(tool for tool in after - before if tool.partition("(")[0] not in before):
        concerns.append(f"it widens `allowed-tools` in {path} with {', '.join(wider)}")
    elif before and not after:
        concerns.append(f"it removes `allowed-tools` from {path}, which may lift the limit on tools")
    # Hosts give further keys a meaning of their own, such as hooks that run commands.
    others = sorted(key for key in old.keys() | new.keys() if key not in _KEYS and old.get(key) != new.get(key))
    return concerns + [f"it changes `{key}` in the front matter of {path}" for key in others]


def _tools(fields: dict[str, Json]) -> set[str]:
    listed = fields.get("allowed-tools") or ""
    return set(_TOOL.findall(" ".join(map(str, listed)) if isinstance(listed, list) else str(listed))) - {"-"}
