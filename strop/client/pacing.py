"""Waiting out a 429. Strop has done nothing with such a request, so it is safe to send any again."""

import random
import time

MOST_SECONDS = 120  # of waiting, for one request


class Pace:
    def __init__(self) -> None:
        self._waited = 0.0

    def waited(self, status: int, retry_after: str | None) -> bool:
        """Whether the request is to be sent again, now that the time which the server named has passed."""
        if status != 429:
            return False
        named = retry_after and retry_after.isascii() and retry_after.isdigit()
        seconds = max(float(retry_after or 1), 0.05) if named else 1
        seconds *= 1 + random.random() / 2  # so that those who share a token do not come back together
        self._waited += seconds
        if self._waited > MOST_SECONDS:
            return False
        time.sleep(seconds)
        return True
