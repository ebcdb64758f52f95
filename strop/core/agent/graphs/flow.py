"""Which node runs when.

A run goes in rounds. Each node that has been handed to is *pending*, and a round runs together every pending
node that no other pending node leads to. So branches join by themselves, a branch not taken holds up nothing,
and the same replies give the same order whatever the timing. The nodes of a loop all lead to each other, so
among them the edge that closes the loop does not count.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from strop.core.agent.graphs.spec import Spec
from strop.core.agent.graphs.templates import render
from strop.core.values import Json

Edges = Mapping[str, list[str]]


def edges_of(spec: Spec) -> Edges:
    return {name: node.targets for name, node in spec.nodes.items()}


def reachable(edges: Edges, starts: Iterable[str]) -> set[str]:
    found: set[str] = set()
    todo = list(starts)
    while todo:
        if (name := todo.pop()) not in found:
            found.add(name)
            todo += edges.get(name, [])
    return found


def waiting_on(spec: Spec) -> dict[str, set[str]]:
    """For each node, those that must wait while it is pending. No two nodes wait on each other."""
    edges = edges_of(spec)
    onward = {name: reachable(edges, [name]) for name in edges}
    forward = _without_loops(spec)
    waiting = {}
    for name in edges:
        ahead = reachable(forward, forward[name])
        waiting[name] = {other for other in onward[name] if other in ahead or name not in onward[other]}
    return waiting


def _without_loops(spec: Spec) -> Edges:
    """Cut each loop where a reader would: at a decision if there is one, and as far from the start as can be."""
    nearest_first = list(dict.fromkeys(spec.start))
    for name in nearest_first:
        nearest_first += [target for target in dict.fromkeys(spec.nodes[name].targets) if target not in nearest_first]
    hops = [(name, target) for name in nearest_first for target in spec.nodes[name].targets]
    hops.sort(key=lambda hop: bool(spec.nodes[hop[0]].routes) or hop[1] not in spec.nodes[hop[0]].next)
    forward: dict[str, list[str]] = {name: [] for name in spec.nodes}
    for name, target in hops:
        if name not in reachable(forward, [target]):
            forward[name].append(target)
    return forward


class Flow:
    """The state of one run."""

    def __init__(self, spec: Spec, waiting: Mapping[str, set[str]], graph_input: Json) -> None:
        self.spec = spec
        self.values: dict[str, Json] = {"input": graph_input}
        self._pending = set(spec.start)
        self._waiting = waiting
        self._taken: Counter[tuple[str, int]] = Counter()
        self._last: Json = None

    def next_round(self) -> list[str]:
        """The nodes to run now, in the file's order. Empty at the end."""
        ready = self._pending.difference(*(self._waiting[name] for name in self._pending))
        self._pending -= ready
        return [name for name in self.spec.nodes if name in ready]

    def succeeded(self, name: str, output: Json) -> None:
        self.values[name] = self._last = output
        node = self.spec.nodes[name]
        for at, route in enumerate(node.routes):
            if self._taken[name, at] != route.times and route.holds(self.values):
                self._taken[name, at] += 1
                self._pending.update(route.to)
                return
        self._pending.update(node.next)

    def failed(self, name: str) -> bool:
        """Hand over to the node's fallback. False if it has none."""
        self.values.pop(name, None)  # An answer from an earlier pass of a loop must not pass for this one's.
        if fallback := self.spec.nodes[name].fallback:
            self._pending.add(fallback)
        return bool(fallback)

    @property
    def output(self) -> Json:
        return self._last if self.spec.output is None else render(self.spec.output, self.values)
