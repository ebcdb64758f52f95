"""The model gateway: an agent in a sandbox calls its models here, and never sees a key or the network.

A reply is kept under its run, its request, and how many such requests the run has made before. So a retried
run gets the same replies for nothing, while no two runs, and no two calls in one run, share a draw.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Mapping
from itertools import count

import httpx2

from strop.core.safety import spending
from strop.core.values import Json, digest
from strop.llm import access, dialects, faults
from strop.llm.caller import Caller
from strop.llm.errors import ModelError, RetryLaterError
from strop.llm.ledger import Call
from strop.llm.tracing import traced
from strop.sandbox.gateway import Request, Response

LARGEST_REPLY = 64 << 20

_JSON = {"content-type": "application/json"}
_EVENTS = {"content-type": "text/event-stream"}
_EVENT_END = re.compile(rb"\r?\n\r?\n")


class Gateway:
    """Draws on the caller's account and budgets, and works while the caller is open."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def environment(self, url: str) -> Mapping[str, str]:
        models = self._caller.models
        keys = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", models.api_key_env, models.openai_api_key_env)
        return dict.fromkeys(keys, access.DUMMY_KEY) | {
            "ANTHROPIC_BASE_URL": url,
            "OPENAI_BASE_URL": f"{url}/v1",
            "STROP_MODELS": json.dumps(models.tasks),
        }

    def tab(self, run: str) -> "Tab":
        return Tab(self._caller, run)


class Tab:
    def __init__(self, caller: Caller, run: str) -> None:
        self.tokens = 0  # Stored replies count too, so that a retry does not make a version look cheaper.
        self.cost: float | None = 0.0
        self._caller = caller
        self._run = run
        self._taken: set[str] = set()
        self._faults: dict[str, Exception] = {}  # Those that no retry by the agent has made good.
        self._delay: RetryLaterError | None = None  # What has cost the agent time, through no fault of its own.

    async def serve(self, request: Request, response: Response) -> bool:
        reply = _Reply(response)
        try:
            order = dialects.read(request, self._caller.models)
        except dialects.RefusedRequestError as error:
            return await reply.refuse(400, f"Strop's gateway: {error}")

        asked = digest(order.route.path, order.headers, order.body)
        name = next(name for nth in count() if (name := digest(self._run, asked, nth)) not in self._taken)
        self._taken.add(name)
        try:
            await self._answer(order, name, reply)
        except Exception as error:
            self._taken.discard(name)  # The agent's next try takes its place.
            return await self._fail(name, error, reply)
        return True

    def check(self, *, timed_out: bool) -> None:
        if self._faults:
            raise min(self._faults.values(), key=lambda fault: isinstance(fault, RetryLaterError))
        if timed_out and self._delay:
            raise self._delay

    async def _answer(self, order: dialects.Order, name: str, reply: "_Reply") -> None:
        endpoint = access.endpoint(self._caller.models, self._caller.workspace, openai=order.route.openai)
        ledger = self._caller.ledger
        if stored := await ledger.find(name):
            self._add(stored.tokens, stored.cost)
            self._faults.pop(name, None)
            await reply.send(_EVENTS if order.body.get("stream") else _JSON, stored.body)
            return
        prompt = 0 if order.route.free else spending.estimate(order.body)
        call = None
        try:
            async with ledger.call(name, order.model, endpoint.url, prompt, order.reply_tokens, self._wait) as call:
                call.turned_away = order.route.free
                provider = "openai" if order.route.openai else "anthropic"
                with traced(call, endpoint.url, order.body, provider, order.route.operation):
                    ending = await self._forward(order, endpoint, call, reply)
        finally:
            if call:
                self._add(call.tokens, call.cost)
        self._faults.pop(name, None)
        # The run may end the moment that the agent has this, so it goes only once the reply is stored.
        await reply.send(_EVENTS if order.body.get("stream") else _JSON, ending)

    async def _forward(self, order: dialects.Order, endpoint: access.Endpoint, call: Call, reply: "_Reply") -> bytes:
        """Pass on all of the reply but its ending, which is returned."""
        # OpenAI's SDK counts /v1 as part of the base address, and Anthropic's as part of the path.
        path = order.route.path.removeprefix("/v1" if endpoint.setting == "openai_base_url" else "")
        headers = order.headers | _JSON | {"authorization": f"Bearer {endpoint.key}"}
        connection = await self._caller.connection(endpoint)
        content = order.outgoing(call.grant.reply_tokens)
        try:
            async with (
                asyncio.timeout(faults.CALL_SECONDS),
                connection.stream("POST", endpoint.url + path + order.query, headers=headers, content=content) as got,
            ):
                if got.status_code != 200:
                    call.turned_away = True
                    raise _failure(order, endpoint, got, faults.parsed(await _whole(got)), call)
                if order.body.get("stream"):
                    sent, ending = await _relay(order, endpoint, got, call, reply)
                else:
                    sent, ending = b"", await _take(order, endpoint, got, call)
        except (httpx2.RequestError, TimeoutError) as error:
            call.turned_away |= isinstance(error, faults.NEVER_SENT)
            raise faults.of_connection(endpoint, error) from None
        call.check_whole()
        call.reply = sent + ending
        return ending

    async def _fail(self, name: str, error: Exception, reply: "_Reply") -> bool:
        message = f"Strop's gateway: {error}"
        if isinstance(error, faults.BadRequestError):
            self._faults.pop(name, None)
            return await reply.refuse(400, message)
        self._faults[name] = error
        if isinstance(error, RetryLaterError):
            self._delay = error
            if error.after is None:
                return await reply.refuse(503, message)
            return await reply.refuse(429, message, {"retry-after": f"{error.after:g}"})
        return await reply.refuse(403, message if isinstance(error, ModelError) else "Strop's gateway has failed.")

    def _wait(self) -> None:
        self._delay = self._delay or RetryLaterError(
            "The agent ran out of time while its call to a model waited for room in the budget. "
            "Raise `budget.tokens` or `budget.tokens_per_day`, or lower `trial.concurrency`."
        )

    def _add(self, tokens: int, cost: float | None) -> None:
        self.tokens += tokens
        self.cost = None if self.cost is None or cost is None else self.cost + cost


class _Reply:
    """A response whose status waits for its first bytes, so that an early fault can still have its own."""

    def __init__(self, response: Response) -> None:
        self._response = response
        self._started = False

    async def send(self, headers: Mapping[str, str], data: bytes, status: int = 200) -> None:
        if not self._started:
            self._started = True
            await self._response.start(status, headers)
        await self._response.write(data)

    async def refuse(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> bool:
        """Send an error that both SDKs can read. False if it has to break into a stream."""
        kind = {400: "invalid_request_error", 403: "permission_error", 429: "rate_limit_error"}.get(status, "api_error")
        error = json.dumps({"type": "error", "error": {"type": kind, "message": message}}).encode()
        if self._started:
            await self._response.write(b"event: error\ndata: %b\n\n" % error)
            return False
        await self.send({**_JSON, **(headers or {})}, error, status)
        return True


async def _take(order: dialects.Order, endpoint: access.Endpoint, got: httpx2.Response, call: Call) -> bytes:
    body = await _whole(got)
    value = faults.parsed(body)
    if not isinstance(value, dict):
        raise faults.ended_early(endpoint) if body.lstrip()[:1] in b"{" else faults.not_an_api(endpoint)
    call.meter.take(value)
    if value.get("error"):
        raise _failure(order, endpoint, got, value, call)
    return body


async def _relay(
    order: dialects.Order, endpoint: access.Endpoint, got: httpx2.Response, call: Call, reply: _Reply
) -> tuple[bytes, bytes]:
    """Pass events on as they come. Returns those, and those held back from the stop reason on."""
    if "text/event-stream" not in got.headers.get("content-type", ""):
        raise faults.not_an_api(endpoint)
    sent, ending = bytearray(), bytearray()
    async for event in _events(got):
        data = faults.parsed(b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")))
        if isinstance(data, dict):
            call.meter.take(data)
            if data.get("type") in ("error", "response.failed") or data.get("error"):
                raise _failure(order, endpoint, got, data.get("response", data), call)
            if order.hides_usage and data.get("usage") and not data.get("choices"):
                continue
        if call.meter.stop:
            ending += event
        else:
            sent += event
            await reply.send(_EVENTS, event)
    if not call.meter.stop:
        raise faults.ended_early(endpoint)
    return bytes(sent), bytes(ending)


def _failure(
    order: dialects.Order, endpoint: access.Endpoint, got: httpx2.Response, body: Json, call: Call
) -> Exception:
    if order.route.free and got.status_code == 404:  # Few local servers count tokens, and agents allow for that.
        return faults.BadRequestError(f"{endpoint.url} does not serve {order.route.path}.")
    fault = faults.of_response(endpoint, order.model, got.status_code, got.headers, body)
    # A limit that the budget has lowered can make a request invalid, as when it falls below that for thinking.
    if isinstance(fault, faults.BadRequestError) and any(name in str(fault) for name in order.route.limits):
        return call.shortfall() or fault
    return fault


async def _chunks(got: httpx2.Response) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in got.aiter_bytes():
        if (size := size + len(chunk)) > LARGEST_REPLY:
            raise faults.BadRequestError(f"The reply is larger than {LARGEST_REPLY >> 20} MiB.")
        yield chunk


async def _whole(got: httpx2.Response) -> bytes:
    return b"".join([chunk async for chunk in _chunks(got)])


async def _events(got: httpx2.Response) -> AsyncIterator[bytes]:
    rest = b""
    async for chunk in _chunks(got):
        *events, rest = _EVENT_END.split(rest + chunk)
        for event in events:
            yield event + b"\n\n"
    if rest.strip():
        yield rest + b"\n\n"
