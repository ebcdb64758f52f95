"""Feedback signals that have been acknowledged and are not yet in PostgreSQL."""

from collections.abc import Sequence
from itertools import accumulate

from temporalio.common import RawValue

from strop.core.lifecycle import signal_refusal

DELIVERY_BYTES = 400_000  # Temporal warns of payloads from 512 KiB


class Inbox:
    """Signals stay raw here. An activity validates them, so that its rules can change without breaking replay."""

    def __init__(self) -> None:
        self.signals: list[bytes] = []
        self.stored = 0

    def accept(self, arguments: Sequence[RawValue]) -> str | None:
        """Return why the signal is refused, if it is."""
        payloads = [argument.payload.data for argument in arguments]
        if not (refusal := signal_refusal(payloads)):
            self.signals += payloads
        return refusal

    def oldest(self) -> list[bytes]:
        """As many signals as one activity can take. They stay here until `remove`."""
        fitting = sum(size <= DELIVERY_BYTES for size in accumulate(len(signal) + 1 for signal in self.signals))
        return self.signals[: max(fitting, 1)]

    def remove(self, count: int) -> None:
        del self.signals[:count]
        self.stored += count
