"""What the OTEL_* variables ask for. The SDK reads the rest of them itself."""

import os
from typing import Literal

from strop.errors import InputError

Signal = Literal["TRACES", "METRICS"]

SCOPE = "strop.telemetry"
HTTP, GRPC = "http/protobuf", "grpc"
_DEFAULT_INTERVAL = 60_000


def _value(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _otlp(signal: Signal, setting: str) -> str:
    return _value(f"OTEL_EXPORTER_OTLP_{signal}_{setting}") or _value(f"OTEL_EXPORTER_OTLP_{setting}")


def protocol(signal: Signal) -> str | None:
    """How the signal is exported, or None if it is not. Raises InputError."""
    exporter = _value(f"OTEL_{signal}_EXPORTER")
    if _value("OTEL_SDK_DISABLED") == "true" or exporter == "none" or not (exporter or _otlp(signal, "ENDPOINT")):
        return None
    if exporter not in ("", "otlp"):
        raise InputError(f"OTEL_{signal}_EXPORTER is {exporter!r}. Set it to otlp or none.")
    chosen = _otlp(signal, "PROTOCOL") or HTTP
    if chosen not in (HTTP, GRPC):
        raise InputError(f"The OTLP protocol is {chosen!r}. Set OTEL_EXPORTER_OTLP_PROTOCOL to {HTTP} or {GRPC}.")
    if chosen == HTTP and not (_otlp(signal, "ENDPOINT") or "http://").startswith(("http://", "https://")):
        raise InputError("The OTLP endpoint must start with http:// or https://.")
    return chosen


def captures_content() -> bool:
    return _value("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT") in ("true", "span_only", "span_and_event")


def metric_interval() -> float:
    """In seconds. Raises InputError."""
    given = _value("OTEL_METRIC_EXPORT_INTERVAL") or str(_DEFAULT_INTERVAL)
    if not given.isdecimal() or not 0 < int(given) < 2**31:
        raise InputError(f"OTEL_METRIC_EXPORT_INTERVAL is {given!r}. Set it to a number of milliseconds, as 60000.")
    return int(given) / 1000
