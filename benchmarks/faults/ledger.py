"""What the world outside Strop knows of one agent: what it sent and asked for, and what its webhook was told."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Notice:
    type: str
    id: str  # the same on every retry of one message
    at: float
    version: int | None = None
    cycle: int | None = None
    snapshot: str | None = None


@dataclass
class Ledger:
    cooldown: float
    asks: bool = False  # its manifest lets nothing out without approval
    # Feedback goes by its comment, since some has no id. It is sent from before the call, and acknowledged after.
    sent: set[str] = field(default_factory=set)
    acknowledged: set[str] = field(default_factory=set)
    runs: set[str] = field(default_factory=set)  # acknowledged
    approvals: set[str] = field(default_factory=set)  # each snapshot, answered or not
    rollbacks: set[int] = field(default_factory=set)  # acknowledged
    notices: list[Notice] = field(default_factory=list)


class Webhook(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, ledgers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.ledgers = ledgers
        self.variables = {
            "FAULTS_WEBHOOK": f"http://127.0.0.1:{self.server_port}/",
            "FAULTS_WEBHOOK_SECRET": "a made-up secret that is long enough",
        }
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Its callers are killed in mid-sentence. A notice that this loses shows in the checks."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        data = message["data"]
        about = {name: data[name] for name in ("version", "cycle", "snapshot")}
        notice = Notice(message["type"], self.headers["webhook-id"], time.time(), **about)
        if data["agent"] in self.server.ledgers:  # the agents of the rare requests have none
            self.server.ledgers[data["agent"]].notices.append(notice)
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass
