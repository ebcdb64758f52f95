"""Reading the reply of a node that gives JSON. Not every server enforces a schema, so it is checked here too."""

import re

from strop.core.agent.graphs.reading import load_json
from strop.core.values import Json, clip

_FENCED = re.compile(r"```(?:json)?\s*\n(.*)```", re.DOTALL)
_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "null": (type(None),),
}


def read_reply(text: str, schema: Json) -> Json:
    """Raises ValueError, with a clause that says what is wrong."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        value = load_json(fenced[1] if fenced else text)
    except ValueError as error:
        raise ValueError(f"the reply is not JSON ({error})") from None
    _check(value, schema, "the reply")
    return value


def _check(value: Json, schema: Json, place: str) -> None:
    """Covers `type`, `enum`, `required`, `properties` and `items`: what placeholders and routes rely on."""
    if not isinstance(schema, dict):
        return
    kinds = schema.get("type", [])
    kinds = kinds if isinstance(kinds, list) else [kinds]
    if kinds and not any(type(value) in _TYPES.get(kind, ()) for kind in kinds):
        raise ValueError(f"{place} should be of type {' or '.join(kinds)}, not {clip(value)!r}")
    if "enum" in schema and str(value).casefold() not in (str(choice).casefold() for choice in schema["enum"]):
        raise ValueError(f"{place} should be one of {clip(schema['enum'], 200)}, not {clip(value)!r}")
    if isinstance(value, dict):
        for key in schema.get("required", []):
            if key not in value:
                raise ValueError(f"{place} lacks `{key}`")
        for key, item in value.items():
            _check(item, schema.get("properties", {}).get(key), f"`{key}`")
    elif isinstance(value, list):
        for item in value:
            _check(item, schema.get("items"), f"an item of {place}")
