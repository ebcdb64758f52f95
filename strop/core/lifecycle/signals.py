"""Which `feedback` signals a workflow takes. Whoever reads them back from a history must count the same ones."""

from collections.abc import Sequence

from strop.core import messages as m

LARGEST_SIGNAL = 1_900_000  # Temporal takes payloads of up to 2 MiB


def signal_refusal(arguments: Sequence[bytes]) -> str | None:
    if len(arguments) != 1:
        return f"`feedback` takes one argument, an object or a list of them, not {len(arguments)}."
    if len(arguments[0]) > LARGEST_SIGNAL:
        return f"A signal may hold {LARGEST_SIGNAL:,} bytes. Send larger feedback to the HTTP API."
    return "The signal is not JSON." if m.SEPARATOR in arguments[0] else None
