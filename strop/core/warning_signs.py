"""Signs of trouble that need no complaint: answers that give up, and inputs that have changed."""

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from strop.core.values import Json

LEAST_INPUTS = 30
DRIFT_ALPHA = 0.001
LEAST_MOVE = 0.1  # of the share of inputs that have a feature; with many inputs a smaller move is real but idle
MOVES_SHOWN = 5
READ = 2_000  # characters of each text
LEAVES = 200  # of each value

_REALLY = r"(?:(?:\w+ly|just|still) ){0,2}"
_UNABLE = rf"\bi(?: {_REALLY}(?:can ?not|can'?t|could not|couldn'?t)|(?: am|'?m| was) {_REALLY}(?:un|not )able to)"
_GIVES_UP = re.compile(
    rf"\bi {_REALLY}(?:do not|don'?t) {_REALLY}(?:know|have (?:enough|that|any|the) information)\b"
    rf"|\bi(?: am|'?m) {_REALLY}not {_REALLY}sure\b"
    rf"|{_UNABLE} {_REALLY}(?:help|answer|assist|say|tell|determine|access|retrieve|look up)\b"
    # To have found no invoices, or to refuse a refund, is an answer. To have no information is not.
    rf"|{_UNABLE} (?:find|locate|provide|give) (?:(?:\w+ ){{0,3}}(?:information|answer|anything)|that|it|out)\b"
    rf"|\bi {_REALLY}have no (?:idea|information)\b"
    r"|\A\W*(?:unknown|n/a|no answer|not sure|no idea)\W*\Z",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W\d_]{2,40}")


def abstains(output: Json, extra_patterns: Sequence[str] = ()) -> bool:
    """Whether any text in the answer gives up. The owner's patterns are regular expressions, in any letter case."""
    texts = [leaf[:READ].replace("\u2019", "'") for _, leaf in _leaves(output) if isinstance(leaf, str)]
    return any(
        _GIVES_UP.search(text) or any(re.search(pattern, text, re.IGNORECASE) for pattern in extra_patterns)
        for text in texts
    )


@dataclass(frozen=True)
class Move:
    feature: str  # a word in quotes, a key, or a range of a number
    before: float  # the share of inputs that have it
    recent: float

    def __str__(self) -> str:
        return f"{self.feature} {self.before:.0%} to {self.recent:.0%}"


@dataclass(frozen=True)
class Drift:
    p_value: float  # corrected for the number of features tried
    moved: list[Move]  # the surest first

    def __str__(self) -> str:
        return ", ".join(map(str, self.moved))


def drift(before_inputs: Sequence[Json], recent_inputs: Sequence[Json], alpha: float = DRIFT_ALPHA) -> Drift | None:
    """Fisher's exact test of each word, key and quartile of a number, with Bonferroni's correction.

    Features are chosen from both samples pooled. So if the inputs are independent draws from one source, drift is
    reported with probability at most `alpha`.
    """
    old, new = len(before_inputs), len(recent_inputs)
    if min(old, new) < LEAST_INPUTS:
        return None
    features = _features([*before_inputs, *recent_inputs])
    before, recent = (Counter(name for row in part for name in row) for part in (features[:old], features[old:]))
    tried = [name for name, count in (before + recent).items() if 5 <= count < old + new]
    found = []
    for name in tried:
        move = Move(name, before[name] / old, recent[name] / new)
        if abs(move.recent - move.before) >= LEAST_MOVE:
            tail = min(excess(recent[name], new, before[name], old), excess(before[name], old, recent[name], new))
            if (p_value := 2 * tail * len(tried)) <= alpha:
                found.append((p_value, name, move))
    found.sort()
    return Drift(found[0][0], [move for *_, move in found[:MOVES_SHOWN]]) if found else None


def excess(hits: int, among: int, other_hits: int, others: int) -> float:
    """The chance of so many of all the hits falling in the first group, if the two groups are alike."""
    total = hits + other_hits
    ways = _log_choose(among + others, total)
    return sum(
        math.exp(_log_choose(among, count) + _log_choose(others, total - count) - ways)
        for count in range(hits, min(among, total) + 1)
    )


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _features(inputs: Sequence[Json]) -> list[set[str]]:
    features: list[set[str]] = [set() for _ in inputs]
    numbers: dict[str, dict[int, float]] = defaultdict(dict)
    for place, value in enumerate(inputs):
        own = defaultdict(list)
        for path, leaf in _leaves(value):
            if path:
                features[place].add(f"`{path}` is {str(leaf).lower()}" if isinstance(leaf, bool) else f"key `{path}`")
            if isinstance(leaf, str):
                features[place].update(f'"{word}"' for word in _WORD.findall(leaf[:READ].casefold()))
            elif isinstance(leaf, int | float) and not isinstance(leaf, bool) and abs(leaf) < 1e100:
                own[path or "input"].append(leaf)
        for path, values in own.items():
            numbers[path][place] = sum(values) / len(values)
    for path, means in numbers.items():
        ordered = sorted(means.values())
        cuts = sorted({ordered[len(ordered) * quarter // 4] for quarter in (1, 2, 3)})
        for place, mean in means.items():
            features[place].update(f"`{path}` under {cut:g}" for cut in cuts[bisect_right(cuts, mean) :])
    return features


def _leaves(value: Json) -> Iterator[tuple[str, Json]]:
    """Each with the dotted path of its keys. A list is read from its end, where a conversation's last turn is."""
    waiting, left = [("", value)], LEAVES
    while waiting and left:
        path, item = waiting.pop()
        if isinstance(item, dict):
            waiting += [(f"{path}.{name}" if path else name, inner) for name, inner in item.items()]
        elif isinstance(item, list):
            waiting += [(path, inner) for inner in item[-LEAVES:]]
        else:
            left -= 1
            yield path, item
