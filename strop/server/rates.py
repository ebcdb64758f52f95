"""How often one token may ask. Only admitted requests are counted, so a wrong token uses up nothing."""

import math
import os
import time
from collections import OrderedDict
from collections.abc import Callable

from starlette.exceptions import HTTPException

from strop.errors import StropError

SETTING = "STROP_RATE_LIMIT"
USUAL_RATE = 2_000
BURST_SECONDS = 10
MOST_TOKENS = 100_000


class RateLimit:
    """For each token, one number: the time by which the requests that it has made are paid off."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._rate, self._clock = _configured(), clock
        self._paid_at: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._paid_at)

    def count(self, token: str) -> None:
        """Raise a 429 if the token is past its rate. A refused request is not counted."""
        now = self._clock()
        paid_at = max(self._paid_at.get(token, now), now)
        if (early := paid_at - now - BURST_SECONDS) >= 0:
            seconds = max(1, math.ceil(early))
            detail = f"A token may make {self._rate:,g} requests a second ({SETTING}). Try again in {seconds} s."
            raise HTTPException(429, detail, {"Retry-After": str(seconds)})
        self._paid_at[token] = paid_at + 1 / self._rate
        self._paid_at.move_to_end(token)
        if len(self._paid_at) > MOST_TOKENS:
            self._paid_at.popitem(last=False)


def _configured() -> float:
    written = os.environ.get(SETTING, "").strip()
    try:
        if (rate := float(written or USUAL_RATE)) >= 0.001:
            return rate
    except ValueError:
        pass
    raise StropError(f"{SETTING} is {written!r}. Give the requests a second for each token, or `inf` for no limit.")
