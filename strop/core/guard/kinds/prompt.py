"""Prompts: the words may change, but the agent's code must still be able to fill the template."""

import re
from collections import Counter
from string import Formatter

from strop.core.agent.manifest import Manifest
from strop.core.agent.patch import Change
from strop.core.guard.kinds.base import GuardError
from strop.core.guard.kinds.text import text_of
from strop.core.values import clip

_NAME = r"[^\W\d]\w*+"
_LOOKUPS = r"(?:\.\w++|\[[\w'\"-]++\])*+"
_SPEC = r"(?:[^{}]?[<>=^])?[-+ ]?#?\d*[,_]?(?:\.\d+)?[bcdeEfFgGnosxX%]?|%[^{}\n]{1,40}"
_PERCENT = r"%\(\w+\)[-#0+]*+\d*+(?:\.\d+)?[sdrfgiex]"
_PLACEHOLDER = re.compile(
    r"\{%[^{}]{1,500}?%\}"
    # A quoted key after the braces is a JSON example, escaped for str.format.
    r"""|\{\{(?!\s*["'][^"'\n]*["']\s*:)(?=[^{}]{0,500}?[^\W\d])[^{}]{1,500}\}\}"""
    rf"|\$\{{{_NAME}[^{{}}\n]{{0,100}}\}}"
    rf"|\{{{_NAME}(?:-\w+)*{_LOOKUPS}(?:![rsa])?(?::(?:{_SPEC}))?\}}"
    rf"|{_PERCENT}"
)
_BARE_DOLLAR = re.compile(r"(?<![\w$\\])\$[A-Za-z_]\w*")
_FIELD = re.compile(rf"\w*+{_LOOKUPS}")
_TAG = re.compile(r"\{%[-+]?\s*(\w+)")


def check(manifest: Manifest, change: Change) -> list[str]:
    before, after = text_of(change.before), text_of(change.after)
    if change.before is None:
        return []
    if change.after is None or (before.strip() and not after.strip()):
        raise GuardError(f"{change.path}: the patch {'empties' if change.after else 'deletes'} the file")
    if problem := _placeholder_problem(before, after) or _template_problem(before, after):
        raise GuardError(f"{change.path}: {problem}")
    return []


def placeholders(text: str, *, dollars: bool = False) -> Counter[str]:
    """A value may be used once or many times, but each Jinja tag counts."""
    found: Counter[str] = Counter()
    for written in _PLACEHOLDER.findall(text) + (_BARE_DOLLAR.findall(text) if dollars else []):
        if written.startswith("{%"):
            found[f"{{% {' '.join(written[2:-2].strip('-+').split())} %}}"] += 1
        elif written.startswith("{{"):
            found["{{" + " ".join(written[2:-2].strip("-").split()) + "}}"] = 1
        else:
            found[written] = 1
    return found


def _placeholder_problem(before: str, after: str) -> str | None:
    dollars = bool(_BARE_DOLLAR.search(before))
    old, new = placeholders(before, dollars=dollars), placeholders(after, dollars=dollars)
    if dropped := old - new:
        return f"the patch drops the placeholder {_listed(dropped)}. A placeholder may move, but must stay"
    if added := new - old:
        return f"the patch adds the placeholder {_listed(added)}, which nothing fills"
    return None


def _listed(names: Counter[str]) -> str:
    return clip(", ".join(sorted(names)), 200)


def _template_problem(before: str, after: str) -> str | None:
    # Where every field follows a dollar sign, the braces belong to another style.
    if (old := _format_fields(before)) and len(old) > before.count("${"):
        new = _format_fields(after)
        if new is None or set(new) != set(old) or new.count("") != old.count(""):
            return "the file is a str.format template, and the patch breaks it. Write literal braces as {{ and }}"
    if re.search(_PERCENT, before) and not _stray_percent(before) and _stray_percent(after):
        return "the file is a %-format template, and the patch breaks it. Write a literal percent sign as %%"
    if _tags_nest(before) and not _tags_nest(after):
        return "the patch moves a Jinja tag out of its block"
    return None


def _format_fields(text: str) -> list[str] | None:
    """None if str.format could not fill the text."""
    try:
        fields = [(name, spec or "") for _, name, spec, _ in Formatter().parse(text) if name is not None]
    except ValueError:
        return None
    valid = all(_FIELD.fullmatch(name) and re.fullmatch(_SPEC, spec) for name, spec in fields)
    return [name for name, _ in fields] if valid else None


def _stray_percent(text: str) -> bool:
    return "%" in re.sub(f"%%|{_PERCENT}", "", text)


def _tags_nest(text: str) -> bool:
    tags = _TAG.findall(text)
    blocks = {tag.removeprefix("end") for tag in tags if tag.startswith("end")}
    inside: list[str] = []
    for tag in tags:
        if tag in blocks:
            inside.append(tag)
        elif (tag in ("else", "elif") and not inside) or (tag.startswith("end") and inside[-1:] != [tag[3:]]):
            return False
        elif tag.startswith("end"):
            inside.pop()
    return not inside
