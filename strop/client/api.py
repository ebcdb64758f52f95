"""The HTTP API as Python calls. The CLI and the demo use nothing else."""

import getpass
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from http.client import HTTPConnection, HTTPException
from typing import IO, TYPE_CHECKING, Self
from urllib.parse import quote, urlencode

from strop.client.connection import RateLimitRetry, current_workspace, workspace_of_token
from strop.core.agent import snapshot
from strop.core.agent.snapshot import Files
from strop.core.values import Json
from strop.errors import InputError, NotFoundError, RefusedError, StropError, TooLargeError
from strop.home import Home

if TYPE_CHECKING:
    import httpx2

TIMEOUT_SECONDS = 1_000
NOT_RUNNING = "Strop is not running. Run `strop up`."
_LOCAL = re.compile(r"http://127\.0\.0\.1:([0-9]{1,5})")
_ERRORS = {
    400: InputError,
    403: RefusedError,
    404: NotFoundError,
    409: RefusedError,
    413: TooLargeError,
    422: InputError,
}


class Api:
    def __init__(self, url: str, token: str, workspace: str | None = None) -> None:
        if not (token.isascii() and token.isprintable()):
            raise InputError("The token holds characters that no token has. Check STROP_TOKEN.")
        self.url = url
        self._headers = {"Strop-Workspace": quote(workspace or workspace_of_token(token)), "Strop-User": quote(_user())}
        self._headers |= {"Authorization": f"Bearer {token}"} if token else {}

    @cached_property
    def _http(self) -> "httpx2.Client":
        import httpx2

        try:
            return httpx2.Client(
                base_url=self.url,
                headers=self._headers,
                timeout=httpx2.Timeout(TIMEOUT_SECONDS, connect=5),
                # Plain HTTP needs no certificates, which are slow to load, and loopback must not go to a proxy.
                verify=self.url.startswith("https"),
                trust_env=httpx2.URL(self.url).host not in ("127.0.0.1", "localhost", "::1"),
            )
        except httpx2.InvalidURL:
            raise InputError(f"{self.url!r} is not an address. Check STROP_URL.") from None

    @classmethod
    def of_home(cls, home: Home) -> Self:
        return cls(_url_in(home), _token_in(home))

    @classmethod
    def from_environment(cls) -> Self:
        """This machine's own token is sent to this machine's own server only."""
        home, named = Home.current(), os.environ.get("STROP_URL", "").strip().rstrip("/")
        is_own = not named or (home.address_file.exists() and named == _url_in(home))
        token = os.environ.get("STROP_TOKEN", "").strip() or (_token_in(home) if is_own else "")
        return cls(named or _url_in(home), token, current_workspace(token))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "_http" in vars(self):
            self._http.close()

    def enter(self, workspace: str) -> None:
        """Ask about this workspace from now on."""
        self._headers["Strop-Workspace"] = quote(workspace)
        if "_http" in vars(self):
            self._http.headers.update(self._headers)

    def health(self) -> Json:
        return self._get("/v1/health")

    def check(self, files: Files) -> Json:
        return self._post("/v1/checks", {"files": snapshot.pack(files)})

    def checking(self, agent: str, files: Files) -> str | None:
        """What a check of these files is doing just now, if one is under way."""
        step: str | None = self._get("/v1/checks", agent=agent, folder=snapshot.snapshot_hash(files))["step"]
        return step

    def register(
        self,
        files: Files,
        *,
        force: bool = False,
        merge: bool | None = None,
        restore: int | None = None,
        started_from: dict[str, str] | None = None,
        dry_run: bool = False,
    ) -> Json:
        """With `merge` left out, `publish.keep_learned` decides whether what Strop has learned is kept."""
        terms = {"merge": merge, "restore": restore, "started_from": started_from, "dry_run": dry_run or None}
        given = {name: value for name, value in terms.items() if value is not None}
        return self._post("/v1/agents", {"files": snapshot.pack(files), "force": force, **given})

    def send_feedback(self, agent: str, items: Sequence[Json]) -> Json:
        return self._post(_path(agent, "/feedback"), items)

    def send_runs(self, agent: str, runs: Sequence[Json]) -> Json:
        return self._post(_path(agent, "/runs"), runs)

    def send_outcomes(self, agent: str, outcomes: Sequence[Json]) -> Json:
        return self._post(_path(agent, "/outcomes"), list(outcomes))

    def import_rows(self, agent: str, rows: Iterable[Json], kind: str) -> Json:
        """If reading `rows` fails, the request is cut short and the server keeps none of them."""
        with tempfile.SpooledTemporaryFile(2**24) as copy:
            content = _ResendableBody(_chunks(rows), copy)
            timeout = (
                5,
                None,
                TIMEOUT_SECONDS,
                TIMEOUT_SECONDS,
            )  # the server stores no row until it has all
            return self._send("POST", _path(agent, "/imports"), params={"as": kind}, content=content, timeout=timeout)

    def export_rows(self, agent: str, kind: str) -> Iterator[Json]:
        import httpx2

        self.versions(agent)  # tells of an unknown agent or a wrong token in the usual words
        try:
            with closing(self._send_with_retries("GET", _path(agent, "/exports"), params={"as": kind})) as response:
                yield from map(json.loads, response.raise_for_status().iter_lines())
        except httpx2.HTTPError as error:
            raise StropError(f"The export broke off: {error}") from None

    def improve(self, agent: str, files: Files | None = None, checked_out: dict[str, str] | None = None) -> Json:
        body = {"files": files and snapshot.pack(files), "checked_out": checked_out}
        return self._post(_path(agent, "/cycles"), {name: value for name, value in body.items() if value})

    def ask(self, agent: str, action: str, **terms: Json) -> Json:
        """`terms` are a `reason`, and what the request holds for: a `cycle`, a `hash` or a `version`."""
        return self._post(_path(agent, f"/{action}"), {name: value for name, value in terms.items() if value})

    def problems(self, agent: str) -> Json:
        """The worst first."""
        return self._get(_path(agent, "/problems"))

    def problem(self, agent: str, number: int) -> Json:
        return self._get(_path(agent, f"/problems/{number:d}"))

    def ignore_problem(self, agent: str, number: int, reason: str) -> Json:
        return self._send("PUT", _path(agent, f"/problems/{number:d}/ignored"), json={"reason": reason})

    def unignore_problem(self, agent: str, number: int) -> Json:
        return self._send("DELETE", _path(agent, f"/problems/{number:d}/ignored"))

    def merge_problem(self, agent: str, number: int, into: int) -> Json:
        return self._post(_path(agent, f"/problems/{number:d}/merge"), {"into": into})

    def fix_problem_next(self, agent: str, number: int) -> Json:
        """The next cycle aims at it first. This starts none."""
        return self._post(_path(agent, f"/problems/{number:d}/next"), {})

    def spot_check(self, agent: str) -> Json:
        return self._get(_path(agent, "/spot-checks"))

    def answer_spot_check(self, agent: str, name: str, choice: str) -> Json:
        """`choice` is "left", "right" or "tie". Returns the next spot check."""
        return self._post(_path(agent, f"/spot-checks/{quote(name, safe='')}"), {"choice": choice})

    def watch(self, agent: str, path: str) -> Json:
        return self._post(_path(agent, "/watches"), {"path": path})

    def watches(self, agent: str) -> Json:
        return self._get(_path(agent, "/watches"))

    def stop_watches(self, agent: str, path: str | None = None) -> Json:
        return self._send("DELETE", _path(agent, "/watches"), params={"path": path} if path else {})

    def tell(self, agent: str, words: str, *, reply_to: str | None = None, dry_run: bool = False) -> Json:
        return self._post(_path(agent, "/tell"), {"words": words, "reply_to": reply_to, "dry_run": dry_run})

    def introspect(self, agent: str) -> Json:
        return self._post(_path(agent, "/introspection"), {})

    def introspection(self, agent: str) -> Json:
        return self._get(_path(agent, "/introspection"))

    def issue_token(self, agent: str | None = None, *, name: str | None = None, role: str = "propose") -> Json:
        """By default, an agent's own."""
        name = f"the agent {agent}" if name is None else name
        return self._post("/v1/tokens", {"name": name, "role": role, "agent": agent})

    def tokens(self) -> Json:
        return self._get("/v1/tokens")

    def revoke_token(self, token_id: str) -> Json:
        return self._send("DELETE", f"/v1/tokens/{quote(token_id, safe='')}")

    def workspace(self) -> Json:
        return self._get("/v1/workspace")

    def cap_workspace(self, auto: Sequence[str] | None) -> Json:
        return self._send("PUT", "/v1/workspace", json={"auto": auto})

    def retention(self) -> Json:
        return self._get("/v1/retention")

    def set_retention(self, *, runs: str | None = None, feedback: str | None = None) -> Json:
        body = json.dumps({"runs": runs, "feedback": feedback})
        return self._send("PATCH", "/v1/retention", content=body, headers={"Content-Type": "application/json"})

    def forget(self, subject: str, ways: Sequence[str] = (), *, dry_run: bool = False) -> Json:
        """It takes as long as the workspace is large, so only connecting has a time limit."""
        body = {"subject": subject, "as": list(ways), "dry_run": dry_run}
        return self._post("/v1/forget", body, timeout=(5, None, TIMEOUT_SECONDS, TIMEOUT_SECONDS))

    def archive(self, agent: str) -> Json:
        return self._send("PUT", _path(agent, "/archive"))

    def unarchive(self, agent: str) -> Json:
        return self._send("DELETE", _path(agent, "/archive"))

    def archived_agents(self) -> Json:
        return self._get("/v1/archived-agents")

    def proposal_files(self, agent: str) -> Files:
        return snapshot.unpack(self._get(_path(agent, "/files"), proposal=True)["files"])

    def statuses(self) -> Json:
        return self._get("/v1/agents")

    def status(self, agent: str) -> Json:
        return self._get(_path(agent))

    def cycle(self, agent: str, number: int) -> Json:
        return self._get(_path(agent, f"/cycles/{number}"))

    def versions(self, agent: str) -> Json:
        return self._get(_path(agent, "/versions"))

    def files(self, agent: str, version: int | None = None) -> tuple[int, Files]:
        found = self._get(_path(agent, "/files"), version=version)
        return found["version"], snapshot.unpack(found["files"])

    def routing(self, agent: str, after: int | None = None, wait: float | None = None) -> Json:
        """With `after`, a revision, it waits up to `wait` seconds for another."""
        return self._get(_path(agent, "/routing"), after=after, wait=wait)

    def download(self, agent: str, version: int) -> Files:
        """A version as production gets it: without its case file."""
        return snapshot.unpack(self._get(_path(agent, f"/versions/{version}/download"))["files"])

    def diff(self, agent: str, old: int | None = None, new: int | None = None, cycle: int | None = None) -> Json:
        return self._get(_path(agent, "/diff"), old=old, new=new, cycle=cycle)

    def report(self, agent: str, version: int | None = None, cycle: int | None = None) -> Json:
        return self._get(_path(agent, "/report"), version=version, cycle=cycle)

    def log(self, agent: str | None, after: int | None = None, limit: int | None = None) -> Json:
        """With no agent, the whole workspace's."""
        return self._get("/v1/log" if agent is None else _path(agent, "/log"), after=after, limit=limit)

    def runs(self, agent: str, **filters: Json) -> Json:
        return self._get(_path(agent, "/runs"), **filters)

    def run(self, agent: str, run: str) -> Json:
        return self._get(_path(agent, "/run"), id=run)

    def feedback(self, agent: str, **filters: Json) -> Json:
        return self._get(_path(agent, "/feedback"), **filters)

    def feedback_item(self, agent: str, item: str) -> Json:
        return self._get(_path(agent, "/feedback-item"), id=item)

    def cases(self, agent: str, **filters: Json) -> Json:
        return self._get(_path(agent, "/cases"), **filters)

    def add_case(self, agent: str, **case: Json) -> Json:
        return self._post(_path(agent, "/cases"), case)

    def change_case(self, agent: str, case: str, **changes: Json) -> Json:
        return self._send("PATCH", _path(agent, f"/cases/{quote(case, safe='')}"), json=changes)

    def workspaces(self) -> Json:
        return self._get("/v1/workspaces")

    def histories(self, agent: str, **filters: Json) -> Json:
        return self._get(_path(agent, "/histories"), **filters)

    def history(self, agent: str, run_id: str) -> Json:
        return self._get(_path(agent, f"/histories/{quote(run_id, safe='')}"))

    def why(self, agent: str, place: str, version: int | None = None) -> Json:
        """`place` is FILE or FILE:LINE."""
        return self._get(_path(agent, "/why"), place=place, version=version)

    def rerun(self, run: str, *, agent: str | None = None, version: int | None = None) -> Json:
        return self._post("/v1/reruns", {"run": run, "agent": agent, "version": version})

    def sign_in_link(self, page: str = "/") -> str:
        """An address that signs one browser in to the dashboard, as this token's holder."""
        return self.url + str(self._post("/v1/sign-ins", {"page": page})["path"])

    def _get(self, path: str, **query: Json) -> Json:
        """Loading httpx2 would double the time of a command that only reads from this machine's own server."""
        query = {name: value for name, value in query.items() if value is not None}
        if not (local := _LOCAL.fullmatch(self.url)) or int(local[1]) >= 2**16:
            return self._send("GET", path, params=query)
        target = f"{path}?{urlencode(query, doseq=True, errors='replace')}" if query else path
        retry = RateLimitRetry()
        try:
            while True:
                with closing(HTTPConnection("127.0.0.1", int(local[1]), timeout=TIMEOUT_SECONDS)) as connection:
                    connection.request("GET", target, headers=self._headers)
                    response = connection.getresponse()
                    content = response.read()
                if not retry.waited(response.status, response.getheader("Retry-After")):
                    return self._answer(response.status, content)
        except (OSError, HTTPException):
            raise self._unreachable() from None

    def _post(self, path: str, body: Json, **options: Json) -> Json:
        headers = {"Content-Type": "application/json"}
        return self._send("POST", path, content=json.dumps(body), headers=headers, **options)

    def _send(self, method: str, path: str, **options: Json) -> Json:
        import httpx2

        try:
            with closing(self._send_with_retries(method, path, **options)) as response:
                response.read()
        except httpx2.UnsupportedProtocol:
            raise InputError("STROP_URL must start with http:// or https://.") from None
        except httpx2.TransportError:
            raise self._unreachable() from None
        return self._answer(response.status_code, response.content)

    def _send_with_retries(self, method: str, path: str, **options: Json) -> "httpx2.Response":
        """The response, still to be read and closed."""
        retry = RateLimitRetry()
        while True:
            response = self._http.send(self._http.build_request(method, path, **options), stream=True)
            if not retry.waited(response.status_code, response.headers.get("Retry-After")):
                return response
            response.close()

    def _unreachable(self) -> StropError:
        return StropError(f"Strop does not answer at {self.url}. Run `strop up`.")

    def _answer(self, status: int, content: bytes) -> Json:
        try:
            body = json.loads(content)
            if 200 <= status < 300:
                return body
            raise _ERRORS.get(status, StropError)(body["error"])
        except (ValueError, KeyError, TypeError):
            raise StropError(f"What answers at {self.url} is not Strop (status {status}). Run `strop up`.") from None


def _path(agent: str, rest: str = "") -> str:
    if not agent.strip(".") or "/" in agent:
        raise NotFoundError(f"There is no agent {agent!r}. Give its name, as `strop status` lists it.")
    return f"/v1/agents/{quote(agent, safe='', errors='replace')}{rest}"


def _chunks(rows: Iterable[Json]) -> Iterator[bytes]:
    chunk = bytearray()
    for row in rows:
        chunk += json.dumps(row).encode() + b"\n"
        if len(chunk) > 2**16:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


class _ResendableBody:
    """A stream that can be sent again after a 429, though its source may be a pipe."""

    def __init__(self, chunks: Iterator[bytes], copy: IO[bytes]) -> None:
        self._chunks, self._copy = chunks, copy

    def __iter__(self) -> Iterator[bytes]:
        self._copy.seek(0)
        yield from iter(lambda: self._copy.read(2**16), b"")
        for chunk in self._chunks:
            self._copy.write(chunk)
            yield chunk


def _url_in(home: Home) -> str:
    try:
        return str(json.loads(home.address_file.read_text())["url"])
    except (OSError, ValueError, KeyError):
        raise StropError(NOT_RUNNING) from None


def _token_in(home: Home) -> str:
    try:
        return home.token_file.read_text().strip()
    except OSError:
        return ""


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "the owner"
