"""What `strop serve` holds from its start to its exit: a folder, a token and the signals."""

import fcntl
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from strop.always_on.link import Link, Tell
from strop.always_on.supervisor import Supervisor, Terms
from strop.client.api import Api
from strop.errors import InputError, NotFoundError

LAST_WORDS = 10  # seconds to wait for Strop on the way out


def serve(terms: Terms, link: Link, tell: Tell) -> None:
    place = terms.folder.parent
    with _alone_in(place, terms.agent), _token(terms.agent, place / "token-id", link, tell) as variables:
        terms.state.mkdir(mode=0o700, exist_ok=True)
        supervisor = Supervisor(terms, link, variables, tell)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: supervisor.stop())
        supervisor.run()


@contextmanager
def _alone_in(place: Path, agent: str) -> Iterator[None]:
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (place / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{agent} is served from {place} already. Stop that, or give this one a --dir.") from None
        yield


@contextmanager
def _token(agent: str, record: Path, link: Link, tell: Tell) -> Iterator[dict[str, str]]:
    """Its id stays on disk until it is revoked, so that the next start can revoke one that a kill left behind."""
    with Api.from_environment() as api:
        with suppress(FileNotFoundError, NotFoundError):
            if left := record.read_text().strip():
                api.revoke_token(left)
        issued = api.issue_token(agent)
        variables = {"STROP_URL": api.url, "STROP_WORKSPACE": issued["workspace"], "STROP_TOKEN": issued["token"]}
    try:
        record.write_text(issued["id"])
        yield variables
    finally:
        link.send(lambda api: api.revoke_token(issued["id"]))
        if link.flush(LAST_WORDS):
            record.unlink(missing_ok=True)
        else:
            text = f"Strop does not answer. The token {issued['id']} is revoked when `strop serve` next starts."
            tell("warning", link.line.live.version, text)
