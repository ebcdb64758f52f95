"""Whether a token that a person chose is fit to be the owner's. Randomness cannot be proved, but its lack often can."""

import re
from itertools import pairwise

SHORTEST = 32
LONGEST = 1_024
FEWEST_KINDS = 8


def weakness(token: str) -> str | None:
    """How the sentence "The token ..." ends, if it is weak."""
    if not re.fullmatch(r"[!-~]*", token):
        return "has a space, or a character that a header cannot carry"
    if not SHORTEST <= len(token) <= LONGEST:
        return f"has {len(token):,} characters, and needs {SHORTEST} to {LONGEST:,}"
    repeats = any(token[period:] == token[:-period] for period in range(1, len(token) // 2 + 1))
    counts = sum(abs(ord(one) - ord(other)) == 1 for one, other in pairwise(token)) > len(token) * 0.75
    if repeats or counts or len(set(token)) < FEWEST_KINDS:
        return "follows a pattern that could be guessed"
    return None
