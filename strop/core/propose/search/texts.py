"""Which study cases read alike."""

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from strop.core.propose.search.moves import Study

MOST_EXAMPLES = 8
MOST_SIMILAR = 200
LEAST_SIMILARITY = 0.2
LONGEST_TEXT = 400


class Texts:
    def __init__(self, study: Sequence[Study]) -> None:
        self._study = study

    def similar(self, examples: Sequence[Study]) -> list[Study]:
        """Cases that hold enough of one example's words, rare ones counting most. The closest come first."""
        closeness: dict[int, float] = {}
        for example in examples[:MOST_EXAMPLES]:
            # A word that no other case has can match nothing, and one that most have tells nothing.
            holders = [self._places[word] for word in _words(example.text)]
            holders = [places for places in holders if 1 < len(places) <= len(self._study) / 2]
            rarities = [math.log(len(self._study) / len(places)) for places in holders]
            shared: dict[int, float] = defaultdict(float)
            for places, rarity in zip(holders, rarities, strict=True):
                share = rarity / sum(rarities)
                for place in places:
                    shared[place] += share
            for place, share in shared.items():
                if share >= closeness.get(place, LEAST_SIMILARITY):
                    closeness[place] = share
        return [self._study[place] for place in heapq.nlargest(MOST_SIMILAR, closeness, key=closeness.__getitem__)]

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, case in enumerate(self._study):
            for word in _words(case.text):
                places[word].append(place)
        return places


def _words(text: str) -> list[str]:
    """Each word once. Not a set, whose order would differ from one process to the next."""
    return list(dict.fromkeys(re.findall(r"\w+", text[:LONGEST_TEXT].lower())))
