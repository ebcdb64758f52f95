"""A worker's `/healthz` and `/readyz`. Both are answered by its event loop, so one that is stuck fails them."""

import asyncio
import json
import socket
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

PATIENCE = 5

Fault = Callable[[], Coroutine[None, None, str | None]]


async def _alive() -> None:
    return None


def answer(listener: socket.socket, unready: Fault) -> None:
    loop = asyncio.get_running_loop()
    checks: dict[str, Fault] = {"/healthz": _alive, "/readyz": unready}

    class Handler(BaseHTTPRequestHandler):
        timeout = PATIENCE

        def do_GET(self) -> None:
            if not (check := checks.get(self.path.partition("?")[0])):
                return self._reply(404, "A worker has only /healthz and /readyz.")
            try:
                fault = asyncio.run_coroutine_threadsafe(check(), loop).result(PATIENCE)
            except TimeoutError:
                fault = f"The worker has been busy or stuck for {PATIENCE} s."
            return self._reply(503 if fault else 200, fault)

        def _reply(self, status: int, fault: str | None) -> None:
            body = json.dumps({"error": fault} if fault else {"ok": True}).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            with suppress(OSError):  # the prober has given up
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingTCPServer):
        daemon_threads = True

        def handle_error(self, *_: object) -> None:
            pass  # a connection that was reset, or a loop that has ended

    server = Server(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    # It ends with the process, so it need not wake to look for a shutdown.
    threading.Thread(target=server.serve_forever, args=(3_600,), daemon=True).start()
