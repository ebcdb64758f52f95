"""The model gateway: an agent in a sandbox calls its models here, and never sees a key or the network.

A reply is kept under its run, its request, and how many such requests the run has made before. So a retried
run gets the same replies for nothing, while no two runs, and no two calls in one run, share a draw.

A provider's passing fault is kept from the agent: its request stays open while the call is tried again, and its
clock stands still. If the agent notices all the same, because a stream broke off or its own time limit passed,
the run is thrown away and repeated.
"""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

import httpx2

from strop.core.agent.manifest_schema import CLOUDS, Models
from strop.core.safety import budgets
from strop.core.values import Json, digest
from strop.errors import BadRequestError, ModelError, RetryLaterError
from strop.llm import endpoints, gateway_requests, providers, retries
from strop.llm.aws_frames import Frames
from strop.llm.budgets import Call
from strop.llm.gateway_requests import ModelRequest
from strop.llm.model_client import ModelClient
from strop.llm.retries import POLL, Backoff
from strop.llm.tracing import traced
from strop.sandbox import drain
from strop.sandbox.spec import DUMMY_KEY, Request, Response

T = TypeVar("T")

LONG_WAIT = 5.0  # Seconds. An agent that watches the time may have cut its work short after such a wait.
LARGEST_REPLY = 64 << 20

_JSON = {"content-type": "application/json"}
_EVENTS = {"content-type": "text/event-stream"}
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_TOLD = ("provider", "effort")
_KEEP_ALIVE = b": keep-alive\n\n"
_WAITED_FOR_BUDGET = (
    "The agent's call to a model had to wait for room in the budget. "
    "Raise `budget.tokens` or `budget.tokens_per_day`, or lower `trial.concurrency`."
)


@dataclass
class _Attempts:
    """What the earlier attempts at one run leave for the next."""

    scored: bool = False
    may_recheck: bool = False  # Once, on the mere chance that a wait has changed its result.
    repeated: bool = False
    hold_streams: bool = False  # One has broken off, so each is now passed on only when it is whole.
    most_answers: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # How long each stored reply took to come.


@dataclass
class _Delay:
    """The time that one call has lost, from its first attempt to the start of its latest."""

    backoff: Backoff
    start: float
    end: float | None  # None while it waits.


class Gateway:
    """Draws on the client's account and budgets, and works while the client is open."""

    def __init__(self, client: ModelClient) -> None:
        self._client = client
        self._runs: dict[str, _Attempts] = {}

    def environment(self, url: str) -> Mapping[str, str]:
        models = self._client.models
        keys = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", models.api_key_env, models.openai_api_key_env)
        variables = dict.fromkeys(keys, DUMMY_KEY) | {
            "ANTHROPIC_BASE_URL": url,
            "OPENAI_BASE_URL": f"{url}/v1",
            "STROP_MODELS": json.dumps(models.tasks),
        }
        if models.provider_name in CLOUDS:
            variables |= _cloud_environment(models, url)
        # For Strop's own runner of skills.
        variables |= {f"STROP_{key.upper()}": value for key, value in models.settings.items() if key in _TOLD}
        # Only then, since many programs choose Azure whenever these are set.
        if "azure" in f"{models.openai_base_url} {models.openai_api_key_env}".lower():
            variables |= {"AZURE_OPENAI_ENDPOINT": url, "AZURE_OPENAI_API_KEY": DUMMY_KEY}
            variables["OPENAI_API_VERSION"] = "preview"  # Azure's clients demand one. It is not passed on.
        return variables

    def tab(self, run: str) -> "Tab":
        return Tab(self._client, run, self._runs.get(run) or _Attempts())

    async def repeat(self, run: str, attempt: Callable[[], Awaitable[T]], *, scored: bool = False) -> T:
        attempts = self._runs[run] = _Attempts(scored, may_recheck=True)
        backoff = Backoff(self._client.retries)
        try:
            while True:
                await backoff.wait()
                try:
                    result = await attempt()
                except RetryLaterError as fault:
                    backoff.failed(fault)
                    attempts.repeated = True
                else:
                    if attempts.repeated:
                        self._client.retries.note_progress()
                    return result
        finally:
            self._runs.pop(run, None)


def _cloud_environment(models: Models, url: str) -> dict[str, str]:
    """What leads that cloud's client in Anthropic's SDK to the gateway. Its region and project are ignored."""
    region, provider = models.settings.get("region"), models.provider_name
    own = {
        "bedrock": {"AWS_BEARER_TOKEN_BEDROCK": DUMMY_KEY, "AWS_REGION": region or "us-east-1"},
        "vertex": {"CLOUD_ML_REGION": region or "global", "ANTHROPIC_VERTEX_PROJECT_ID": "trial"},
    }.get(provider, {})
    return {f"ANTHROPIC_{provider.upper()}_BASE_URL": url, endpoints.KEYS[provider]: DUMMY_KEY, **own}


class Tab:
    """The calls of one attempt at one run: it answers them, and adds up their tokens, cost and delays."""

    def __init__(self, client: ModelClient, run: str, attempts: _Attempts) -> None:
        self.tokens = 0  # Stored replies count too, so that a retry does not make a version look cheaper.
        self.calls = 0
        self.cost: float | None = 0.0
        self._client = client
        self._run = run
        self._attempts = attempts
        self._answers = 0
        self._taken: set[str] = set()
        self._open: set[_Reply] = set()
        self._faults: dict[str, Exception] = {}  # Of the calls whose answer has not reached the agent.
        self._delays: dict[str, _Delay] = {}
        self._cause: RetryLaterError | None = None  # Of the latest delay.

    @property
    def waited(self) -> float:
        total = reached = 0.0
        for delay in sorted(self._delays.values(), key=lambda delay: delay.start):
            end = max(delay.end or time.monotonic(), reached)
            total, reached = total + end - max(delay.start, reached), end
        return total

    async def serve(self, incoming: Request, response: Response) -> bool:
        reply = _Reply(response, hold=self._attempts.hold_streams, frames=gateway_requests.wants_frames(incoming))
        if listing := gateway_requests.model_listing(incoming, self._client.models):
            status, answer = listing
            if status != 200:
                return await reply.refuse(status, f"Strop's gateway: {answer}")
            await reply.send(_JSON, json.dumps(answer).encode())
            return True
        try:
            request = gateway_requests.read(incoming, self._client.models)
        except gateway_requests.RefusedRequestError as error:
            return await reply.refuse(400, f"Strop's gateway: {error}")

        asked = digest(request.route.path, request.headers, request.body)
        name = next(name for nth in count() if (name := digest(self._run, asked, nth)) not in self._taken)
        self._taken.add(name)
        self._open.add(reply)
        try:
            await self._answer(request, name, reply)
        except Exception as error:
            self._taken.discard(name)  # The agent's next try takes its place.
            return await self._fail(name, error, reply)
        finally:
            self._open.discard(reply)
        return True

    async def check(self, *, failed: bool) -> None:
        retries, attempts = self._client.retries, self._attempts
        # Only the end of a call that the agent ran out of time on tells a slow model from one that is down.
        while not (retries.interactive or self._faults) and any(failed or each.abandoned for each in self._open):
            retries.note_fault(RetryLaterError("The model has not answered a call that the agent ran out of time on."))
            with drain.idle():
                await asyncio.sleep(POLL)
        if self._faults:
            raise min(self._faults.values(), key=lambda fault: isinstance(fault, RetryLaterError))
        if self._cause and attempts.may_recheck and (failed or (attempts.scored and self.waited > LONG_WAIT)):
            attempts.may_recheck = False
            raise RetryLaterError(str(self._cause))

    async def _answer(self, request: ModelRequest, name: str, reply: "_Reply") -> None:
        endpoint = endpoints.endpoint(self._client.models, self._client.workspace, openai=request.route.openai)
        headers = _EVENTS if request.body.get("stream") else _JSON
        if stored := await self._client.account.find(name):
            self._answers += 1
            self._add(stored.tokens, stored.cost)
            self._faults.pop(name, None)
            # At the pace at which it first came, so that a repeat does not make a version look faster.
            parts = stored.body.splitlines(keepends=True) if name in self._attempts.seconds else [stored.body]
            began, seconds = time.monotonic(), self._attempts.seconds.get(name, 0)
            for nth, part in enumerate(parts, 1):
                await asyncio.sleep(began + seconds * nth / len(parts) - time.monotonic())
                await reply.send(headers, part)
            return
        ending = await self._fetch(request, endpoint, name, reply)
        self._note_answer()
        if not reply.hung_up():
            self._faults.pop(name, None)
        # The run may end the moment that the agent has this, so it goes only once the reply is stored.
        await reply.send(headers, ending)

    async def _fetch(self, request: ModelRequest, endpoint: endpoints.Endpoint, name: str, reply: "_Reply") -> bytes:
        """Try until the call is answered, or until the agent has seen it fail. Returns what is left to send."""
        delay = self._delays.get(name) or _Delay(Backoff(self._client.retries), time.monotonic(), None)

        def note_delay(cause: RetryLaterError) -> None:
            self._faults[name] = self._cause = cause
            self._delays[name], delay.end = delay, None

        prompt = 0 if request.route.free else budgets.estimate(request.body)
        provider = "openai" if request.route.openai else "anthropic"
        delay.end = None
        try:
            while True:
                await delay.backoff.wait(reply.hung_up)
                call = None
                try:
                    async with self._client.account.call(
                        *(name, request.model, endpoint.url, prompt, request.reply_tokens),
                        on_wait=lambda: note_delay(RetryLaterError(_WAITED_FOR_BUDGET)),
                    ) as call:
                        call.unbilled, delay.end = request.route.free, time.monotonic()
                        with traced(call, endpoint.url, request.body, provider, request.route.operation):
                            ending = await self._forward(request, endpoint, call, reply)
                        self._attempts.seconds[name] = time.monotonic() - delay.end
                    return ending
                except RetryLaterError as fault:
                    call = None  # The budgets pay for a reply that broke off, but it is no part of the run's cost.
                    note_delay(fault)
                    delay.backoff.failed(fault)
                    if reply.partly_sent:
                        self._attempts.hold_streams = True
                        raise
                finally:
                    if call:
                        self._add(call.tokens, call.cost)
        finally:
            delay.end = delay.end or time.monotonic()

    def _note_answer(self) -> None:
        """A repeat makes progress only once it gets further than the attempts before it."""
        self._answers += 1
        if self._answers > self._attempts.most_answers:
            self._attempts.most_answers = self._answers
            self._client.retries.note_progress()

    async def _forward(self, request: ModelRequest, endpoint: endpoints.Endpoint, call: Call, reply: "_Reply") -> bytes:
        """Pass on all of the reply but its ending, which is returned."""
        outgoing = request.route.path + request.query, request.headers, request.outgoing(call.grant.reply_tokens)
        call.unbilled = True  # Until there is something to send it with.
        if endpoint.provider in CLOUDS:
            sending = (await self._client.sender(endpoint.provider, endpoint)).forward(*outgoing)
        else:
            sending = providers.post(await self._client.connection(endpoint), endpoint, *outgoing)
        call.unbilled = request.route.free
        try:
            async with asyncio.timeout(retries.CALL_SECONDS), sending as remote:
                if remote.status_code != 200:
                    raise _failure(request, endpoint, remote, retries.parsed(await _read_body(remote)), call)
                if request.body.get("stream"):
                    sent, ending = await _relay(request, endpoint, remote, call, reply)
                else:
                    sent, ending = b"", await _read_response(request, endpoint, remote, call)
        except (httpx2.RequestError, TimeoutError) as error:
            unstarted = bool(request.body.get("stream")) and not call.meter.begun
            call.unbilled |= unstarted or isinstance(error, retries.NEVER_SENT)
            raise retries.of_connection(endpoint, error) from None
        call.check_not_cut_by_budget()
        call.reply = sent + ending
        return ending

    async def _fail(self, name: str, error: Exception, reply: "_Reply") -> bool:
        message = f"Strop's gateway: {error}"
        if isinstance(error, BadRequestError):
            self._note_answer()
            if not reply.hung_up():
                self._faults.pop(name, None)
            return await reply.refuse(400, message)
        self._faults[name] = error
        if isinstance(error, RetryLaterError):
            return await reply.refuse(503, message)
        return await reply.refuse(403, message if isinstance(error, ModelError) else "Strop's gateway has failed.")

    def _add(self, tokens: int, cost: float | None) -> None:
        self.calls += bool(tokens)
        self.tokens += tokens
        self.cost = None if self.cost is None or cost is None else self.cost + cost


class _Reply:
    """A response whose status waits for its first bytes, so that an early fault can still have its own."""

    def __init__(self, response: Response, *, hold: bool, frames: bool) -> None:
        self._frames = Frames() if frames else None
        self.hold = hold
        self.partly_sent = False  # The agent has a part of one attempt's reply, so no other attempt can serve.
        self.hung_up = response.hung_up
        self._response = response
        self._started = False

    @property
    def abandoned(self) -> bool:
        """Whether the agent stopped listening before it was sent anything."""
        return not self._started and self.hung_up()

    async def send(self, headers: Mapping[str, str], data: bytes, status: int = 200) -> None:
        if self._frames and headers is _EVENTS:
            headers, data = Frames.HEADERS, self._frames.of(data)
        if not self._started:
            self._started = True
            await self._response.start(status, headers)
        await self._response.write(data)

    async def refuse(self, status: int, message: str) -> bool:
        """Send an error that both SDKs can read. False if it has to break into a stream."""
        kind = {400: "invalid_request_error", 403: "permission_error", 404: "not_found_error"}.get(status, "api_error")
        error = json.dumps({"type": "error", "error": {"type": kind, "message": message}}).encode()
        if self._started:
            await self.send(_EVENTS, b"event: error\ndata: %b\n\n" % error)
            return False
        await self.send(_JSON, error, status)
        return True


async def _read_response(
    request: ModelRequest, endpoint: endpoints.Endpoint, remote: httpx2.Response, call: Call
) -> bytes:
    body = await _read_body(remote)
    value = retries.parsed(body)
    if not isinstance(value, dict):
        raise retries.ended_early(endpoint) if body.lstrip()[:1] in b"{" else retries.not_an_api(endpoint)
    call.meter.take(value)
    if value.get("error"):
        raise _failure(request, endpoint, remote, value, call)
    return body


async def _relay(
    request: ModelRequest, endpoint: endpoints.Endpoint, remote: httpx2.Response, call: Call, reply: _Reply
) -> tuple[bytes, bytes]:
    """Pass events on as they come. Returns those, and those held back: all, or from the stop reason on."""
    if "text/event-stream" not in remote.headers.get("content-type", ""):
        raise retries.not_an_api(endpoint)
    sent, ending = bytearray(), bytearray()
    async for event in _events(remote):
        data = retries.parsed(b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")))
        if isinstance(data, dict):
            call.meter.take(data)
            if data.get("type") in ("error", "response.failed") or data.get("error"):
                raise _failure(request, endpoint, remote, data.get("response", data), call)
            if request.hides_usage and data.get("usage") and not data.get("choices"):
                continue
        if call.meter.stop:
            ending += event
        elif reply.hold:
            ending += event
            await reply.send(_EVENTS, _KEEP_ALIVE)
        else:
            sent += event
            reply.partly_sent = True
            await reply.send(_EVENTS, event)
    if not call.meter.stop:
        raise retries.ended_early(endpoint)
    return bytes(sent), bytes(ending)


def _failure(
    request: ModelRequest, endpoint: endpoints.Endpoint, remote: httpx2.Response, body: Json, call: Call
) -> Exception:
    call.unbilled |= not call.meter.begun
    if request.route.free and remote.status_code == 404:  # Few local servers count tokens, and agents allow for that.
        return BadRequestError(f"{endpoint.url} does not serve {request.route.path}.")
    fault = retries.of_response(endpoint, request.model, remote.status_code, remote.headers, body)
    # A limit that the budget has lowered can make a request invalid, as when it falls below that for thinking.
    if isinstance(fault, BadRequestError) and any(name in str(fault) for name in request.route.limits):
        return call.budget_error() or fault
    return fault


async def _chunks(remote: httpx2.Response) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in remote.aiter_bytes():
        if (size := size + len(chunk)) > LARGEST_REPLY:
            raise BadRequestError(f"The reply is larger than {LARGEST_REPLY >> 20} MiB.")
        yield chunk


async def _read_body(remote: httpx2.Response) -> bytes:
    return b"".join([chunk async for chunk in _chunks(remote)])


async def _events(remote: httpx2.Response) -> AsyncIterator[bytes]:
    rest = b""
    async for chunk in _chunks(remote):
        *events, rest = _EVENT_END.split(rest + chunk)
        for event in events:
            yield event + b"\n\n"
    if rest.strip():
        yield rest + b"\n\n"
