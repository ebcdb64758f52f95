"""Logs: one JSON object a line, which says what agent, cycle and trace it is about. A terminal gets plain lines."""

import json
import logging
import re
import sys
import time
from datetime import UTC, datetime

from strop.core.values import Json
from strop.telemetry import secrets, spans

QUIET_FOR = 60  # seconds between an exporter's complaints of one kind

# The path of a webhook is its secret, and HTTP libraries quote whole addresses.
_PATH = re.compile(r"(https?://[^/\s]+)/[^\s\"']+")
_HTTP_LIBRARIES = ("httpx", "httpcore", "urllib3")
_WORKFLOW = re.compile(r"strop/([^/]+)/([^/]+)(?:/cycle/(\d+))?")


def entry(record: logging.LogRecord) -> dict[str, Json]:
    place, message = spans.here(), record.getMessage()
    if record.name.startswith(_HTTP_LIBRARIES):
        message = _PATH.sub(r"\1/...", message)
    workspace, agent, cycle = place.workspace, place.agent, place.cycle
    if not agent and (named := _WORKFLOW.match(getattr(record, "temporal_workflow", {}).get("workflow_id", ""))):
        workspace, agent, cycle = named[1], named[2], int(named[3]) if named[3] else None
    fields = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "logger": record.name,
        "message": secrets.masked(message).rstrip(),
        "workspace": workspace,
        "agent": agent,
        "cycle": cycle,
        "trace_id": place.point and place.point.trace,
        "span_id": place.point and place.point.span,
        "exception": secrets.masked(logging.Formatter().formatException(record.exc_info)) if record.exc_info else None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def readable(line: str) -> str:
    """A line of a log, for people. One that is not Strop's JSON, as from PostgreSQL, stays as it is."""
    try:
        fields = json.loads(line)
        when = datetime.fromisoformat(fields["time"]).astimezone()
        about = f"{fields['agent']}, cycle {fields['cycle']}" if "cycle" in fields else fields.get("agent")
        head = [f"{when:%H:%M:%S}", fields["level"].upper(), *([f"[{about}]"] if about else []), fields["message"]]
        return "\n".join(filter(None, [" ".join(head), fields.get("exception")]))
    except (ValueError, LookupError, TypeError, AttributeError):
        return line


class Formatter(logging.Formatter):
    def __init__(self, *, for_people: bool = False) -> None:
        super().__init__()
        self._for_people = for_people

    def format(self, record: logging.LogRecord) -> str:
        line = json.dumps(entry(record))
        return readable(line) if self._for_people else line


class _Seldom(logging.Filter):
    """While a collector is down, the SDK complains of every attempt and of every span that it drops."""

    def __init__(self) -> None:
        super().__init__()
        self._next: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry"):
            return True
        kind, now = (record.name, record.lineno), time.monotonic()
        if now < self._next.get(kind, 0):
            return False
        self._next[kind] = now + QUIET_FOR
        return True


def to_stderr() -> None:
    """For every logger of the process, and for warnings and uncaught errors."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(for_people=sys.stderr.isatty()))
    handler.addFilter(_Seldom())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in ("httpx", "httpx2"):  # a line for each request would bury the rest
        logging.getLogger(name).setLevel(logging.WARNING)
    sys.excepthook = lambda *error: logging.getLogger("strop").critical("The process failed.", exc_info=error)
