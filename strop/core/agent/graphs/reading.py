"""Reading a graph file, and refusing one that cannot run as it is drawn."""

import json
import re
from collections.abc import Iterable, Iterator

from pydantic import ValidationError

from strop.core.agent.graphs.flow import edges_of, reachable
from strop.core.agent.graphs.spec import Node, Route, Spec
from strop.core.agent.graphs.templates import paths, references
from strop.core.validation import MOST_PROBLEMS, nearest, problems
from strop.core.values import Json, storable
from strop.errors import InputError

MAX_NODES = 200
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def load_json(text: str) -> Json:
    """Raises ValueError, also for a repeated key: `json` would keep the second node and drop the first."""

    def once_each(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
        found: dict[str, Json] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key `{key}` stands twice")
            found[key] = value
        return found

    try:
        return storable(json.loads(text, object_pairs_hook=once_each))
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def read(text: str, path: str) -> Spec:
    try:
        spec = Spec.model_validate(load_json(text))
    except ValidationError as error:
        faults = list(_reworded(error))
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    else:
        faults = list(_wiring_faults(spec)) or list(_reference_faults(spec))
    if faults:
        raise InputError(f"{path}: {' '.join(faults[:5])}")
    return spec


def _reworded(error: ValidationError) -> Iterator[str]:
    for detail, line in zip(error.errors(), problems(Spec, error)[:MOST_PROBLEMS], strict=False):
        if detail["type"] == "extra_forbidden":  # The general advice speaks of TOML's tables.
            place = [str(part) for part in detail["loc"]]
            part = Spec if len(place) == 1 else Node if len(place) == 3 else Route
            line = f"`{'.'.join(place)}` is not a known key. {nearest(place[-1], part.model_fields)}"
        yield line


def _wiring_faults(spec: Spec) -> Iterator[str]:
    if len(spec.nodes) > MAX_NODES:
        yield f"It has {len(spec.nodes)} nodes, and the limit is {MAX_NODES}."
        return
    for name in spec.start:
        if name not in spec.nodes:
            yield f"`start` names `{name}`, which is not a node."
    edges = edges_of(spec)
    reached = reachable(edges, spec.start)
    ends = spec.ends
    for name, node in spec.nodes.items():
        if name == "input" or not _NAME.fullmatch(name):
            yield f"A node cannot be called `{name}`. Use letters, digits, `_` and `-`, and not `input`."
        if not _NAME.fullmatch(node.model):
            yield f"Node `{name}` has the model `{node.model}`. Name a task from [models], such as `default`."
        for target in node.targets:
            if target not in spec.nodes:
                yield f"Node `{name}` has a dangling edge to `{target}`, which is not a node."
        if name not in reached:
            yield f"Node `{name}` is unreachable: no path leads to it from `start`."
        elif (onward := reachable(edges, [name])) <= spec.nodes.keys() and not onward & ends:
            yield f"No path from node `{name}` ever ends."


def _reference_faults(spec: Spec) -> Iterator[str]:
    edges = edges_of(spec)
    after = {name: reachable(edges, targets) for name, targets in edges.items()}
    for name, node in spec.nodes.items():
        earlier = {other for other in spec.nodes if name in after[other]}
        yield from _unknown(spec, f"Node `{name}`", node.reads, earlier)
        yield from _unknown(spec, f"A route of `{name}`", (route.when for route in node.routes), earlier | {name})
    yield from _unknown(spec, "`output`", references(spec.output), set(spec.nodes))


def _unknown(spec: Spec, who: str, reads: Iterable[str], earlier: set[str]) -> Iterator[str]:
    for name, *fields in (path for reference in reads for path in paths(reference)):
        if name == "input":
            continue
        start = f"{who} reads `{'.'.join([name, *fields])}`, but `{name}`"
        if (node := spec.nodes.get(name)) is None:
            yield f"{start} is neither `input` nor a node."
        elif name not in earlier:
            yield f"{start} never runs before it."
        elif fields and not node.tool:
            known = (node.reply_schema or {}).get("properties")
            if not node.gives_json:
                yield f"{start} gives text, which has no fields. Give it a `reply_schema`."
            elif isinstance(known, dict) and fields[0] not in known:
                yield f"{start} has no `{fields[0]}` in its `reply_schema`."
