"""Placeholders: `{{input}}`, `{{node}}`, `{{node.field.0}}`, and `{{first|second}}` for the first with a value."""

import re
from collections.abc import Iterator, Mapping

from strop.core.values import Json, as_text

_PLACEHOLDER = re.compile(r"\{\{\s*(\w[\w.|\- ]*)\}\}")


def paths(reference: str) -> list[list[str]]:
    return [choice.strip().split(".") for choice in reference.split("|")]


def references(template: Json) -> Iterator[str]:
    """What each placeholder refers to, in any text inside the template."""
    if isinstance(template, str):
        yield from (found.strip() for found in _PLACEHOLDER.findall(template))
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from references(item)


def sole_reference(template: str) -> str | None:
    found = _PLACEHOLDER.fullmatch(template)
    return found[1] if found else None


def look_up(reference: str, values: Mapping[str, Json]) -> Json:
    """None for a node that has not run, or a field that is not there."""
    for name, *fields in paths(reference):
        value = values.get(name)
        for field in fields:
            if isinstance(value, list) and field.isdecimal() and int(field) < len(value):
                value = value[int(field)]
            else:
                value = value.get(field) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def render_text(template: str, values: Mapping[str, Json]) -> str:
    """One pass, so that braces in a user's input are never read as placeholders."""
    return _PLACEHOLDER.sub(lambda at: "" if (value := look_up(at[1], values)) is None else as_text(value), template)


def render(template: Json, values: Mapping[str, Json]) -> Json:
    """A text that is one placeholder and nothing else keeps the type of its value."""
    if isinstance(template, str):
        reference = sole_reference(template)
        return look_up(reference, values) if reference else render_text(template, values)
    if isinstance(template, dict):
        return {key: render(item, values) for key, item in template.items()}
    return [render(item, values) for item in template] if isinstance(template, list) else template
