"""Reaching a home's database from a command, whether or not the home is running."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from strop.errors import InputError, StropError
from strop.home import Home
from strop.workers import embedded, external, files, logs, postgres, processes
from strop.workers.ports import Reservations

_START_SECONDS = 90


@contextmanager
def database_url(home: Home, *, create: bool) -> Iterator[str]:
    """STROP_DATABASE_URL, or else the embedded server, which is started for the block if the home is down."""
    if named := os.environ.get("STROP_DATABASE_URL"):
        external.check_postgres(named)
        yield named
    elif embedded.is_running(home):
        try:
            url = embedded.database_url(home)
        except StropError:
            raise InputError("This home runs on a database of your own. Set STROP_DATABASE_URL to it.") from None
        yield url
    elif create or postgres.data_folder(home).exists():
        files.prepare(home)
        with files.lock(home, "control"), _postgres_alone(home) as url:
            yield url
    else:
        raise InputError(f"There is no database in {home.path}. Check STROP_HOME, or set STROP_DATABASE_URL.")


@contextmanager
def _postgres_alone(home: Home) -> Iterator[str]:
    if files.is_locked(home, "supervisor") or processes.find(home, "postgres"):
        raise StropError("Strop is neither up nor down. Run `strop up` or `strop down`, and try again.")
    postgres.create(home)
    postgres.clear_stale_lock(home)
    with Reservations() as reserved:
        port = reserved.choose([])
    log = logs.Reader(home, "postgres")
    with log.path.open("ab") as output:
        server = subprocess.Popen(
            postgres.command(home, port),
            cwd=postgres.data_folder(home),
            env=postgres.without_settings(dict(os.environ)) | processes.label(home, "postgres"),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not postgres.answers(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise StropError(f"PostgreSQL did not start. {log.tail()}")
            time.sleep(0.05)
        yield postgres.url(home, port)
    finally:
        server.send_signal(signal.SIGINT)
        server.wait()
