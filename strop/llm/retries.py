"""What a model server's failure means, and waiting out those that pass.

Only time decides: the clock starts at a fault, and any answer from a model stops it. So a step finishes however
many of its calls fail, as long as some get through.
"""

import asyncio
import json
import logging
import math
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

import httpx2

from strop import allowlists
from strop.core.safety import addresses
from strop.core.values import Json, clip, spoken, storable
from strop.errors import BadRequestError, ModelError, OutageError, RetryLaterError
from strop.llm.endpoints import Endpoint
from strop.sandbox import drain

CALL_SECONDS = 900.0
CONNECT_SECONDS = 10.0
NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)

_SPEND_CAPS = {"enforced_spend_limit_reached", "contract_spend_limit_reached", "insufficient_quota", "billing_error"}
# These come as plain bad requests, with no code to go by.
_OUT_OF_CREDIT = re.compile(r"credit balance is too low|reached your specified .{0,20}usage limits", re.IGNORECASE)
# An error in mid-stream comes after status 200, and has only its type.
_STATUS_OF = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "overloaded_error": 529,
    "validationException": 400,
    "throttlingException": 429,
}
_NO_PATH = re.compile(r"not found|path|route|url|endpoint", re.IGNORECASE)
_CODES = {str(status) for status in range(400, 600)}
# Gemini gives status 400 for a wrong key, and Bedrock 403.
_WRONG_KEY = re.compile(
    r"API key not valid|pass a valid API key|API Key is valid|invalid API key"
    r"|(security|bearer) token.{0,30} (invalid|expired)",
    re.IGNORECASE,
)

INTERACTIVE_PATIENCE = 30.0  # Seconds with no answer, after which a person who is waiting would rather be told.
RATE_LIMIT_PATIENCE = 120.0  # With no server to try later, a limit for each minute is waited out.
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 30.0
POLL = 0.05

log = logging.getLogger("strop")


def of_response(
    endpoint: Endpoint, model: str, status: int, headers: Mapping[str, str], body: Json
) -> ModelError | RetryLaterError:
    body = body[0] if isinstance(body, list) and body else body  # Google's
    error = body.get("error", body) if isinstance(body, dict) else body
    error = error if isinstance(error, dict) else {"message": error}
    details = error.get("details")
    codes = {str(error.get("type")), str(error.get("code"))}
    codes.add(str(details.get("error_code")) if isinstance(details, dict) else "")
    message = error.get("message") or error.get("Message") or error.get("detail") or ""
    said = " ".join(storable(endpoint.masked(str(message))).replace("\0", "").split())
    quote = f" It said: {clip(said, 500)}" if said else ""
    url = endpoint.url
    if status == 200:
        status = _STATUS_OF.get(
            str(error.get("type")), int(code) if (code := str(error.get("code"))) in _CODES else 500
        )

    if status == 402 or codes & _SPEND_CAPS or (status == 400 and _OUT_OF_CREDIT.search(said)):
        return ModelError(f"The account at {url} has reached its spend cap. Raise it with the provider.{quote}")
    if status == 401 or (status in (400, 403) and _WRONG_KEY.search(said)):  # Its words may hold a part of the key.
        if not endpoint.key:
            return ModelError(f"{url} rejected this machine's credentials. Renew them, and {allowlists.restart()}.")
        return ModelError(
            f"{url} rejected the key. Set {endpoint.variable} to a valid one, and {allowlists.restart()}."
        )
    if status == 403:
        return ModelError(f"The key in {endpoint.variable} may not use {model} at {url}. Check its rights.{quote}")
    if status == 400 and "anthropic-workspace-id" in said:
        return ModelError(
            f"The key in {endpoint.variable} needs a valid `anthropic-workspace-id` header. "
            f'Set `headers = {{ anthropic-workspace-id = "..." }}` in [models].{quote}'
        )
    if status == 404 and "use case details" in said:  # Bedrock, until the account has filled in a form
        return ModelError(f"The account at {url} may not use {model} yet.{quote}")
    if status == 429 and said.startswith("Request too large"):  # OpenAI. No pause makes it fit.
        return BadRequestError(
            f"One request is larger than the account's rate limit for {model} at {url}. "
            f"Raise the limit with the provider, or name another model.{quote}"
        )
    about_model = re.search(rf"model|deployment|\b{re.escape(model)}\b", f"{said} {codes}", re.IGNORECASE)
    no_path = status in (404, 405) and not about_model and ("not_found_error" not in codes or _NO_PATH.search(said))
    if no_path and endpoint.provider == "anthropic" and url != addresses.ANTHROPIC_URL:
        return ModelError(
            f"{url} does not serve this API. Write `base_url` without /v1. For a server that has only Chat "
            f'Completions, set `provider = "openai"` and `openai_base_url` in [models].{quote}'
        )
    if no_path and endpoint.provider == "openai":
        return ModelError(f"{url} does not serve this API. Check `openai_base_url`, which usually ends in /v1.{quote}")
    if status == 404 or "model_not_found" in codes or "model identifier is invalid" in said:
        return ModelError(
            f"{url} does not know the model {model}. Check its name in [models], and `{endpoint.setting}`.{quote}"
        )
    if status < 400:
        return ModelError(
            f"{url} redirects, and Strop follows no redirect. Set `{endpoint.setting}` to the final address."
        )
    # Bedrock gives 424 for a stream that has failed.
    if (
        status in (408, 409, 429)
        or (status == 424 and endpoint.provider == "bedrock")
        or (status >= 500 and status != 501)
    ):
        what = {429: "hit a rate limit", 529: "is overloaded"}.get(status, f"failed with status {status}")
        return RetryLaterError(f"{model} at {url} {what}.{quote}", retry_after(headers), rate_limit=status == 429)
    return BadRequestError(
        f"{url} refused the request for {model} as invalid (status {status}). Check that [models] names "
        f"a model that can take it.{quote}"
    )


def of_connection(endpoint: Endpoint, error: BaseException) -> RetryLaterError:
    if isinstance(error, TimeoutError):
        return RetryLaterError(f"{endpoint.url} did not finish its reply within {CALL_SECONDS:g} s.")
    why = clip(endpoint.masked(str(error)), 200) or type(error).__name__
    return RetryLaterError(f"The connection to {endpoint.url} failed ({why}).")


def ended_early(endpoint: Endpoint) -> RetryLaterError:
    return RetryLaterError(f"The reply from {endpoint.url} ended early.")


def not_an_api(endpoint: Endpoint) -> ModelError:
    return ModelError(f"{endpoint.url} did not answer as a model's API does. Check `{endpoint.setting}` in [models].")


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0.0)
    with suppress(ValueError, TypeError, OverflowError):
        return max((parsedate_to_datetime(headers.get("retry-after", "")) - datetime.now(UTC)).total_seconds(), 0.0)
    return None


def parsed(body: bytes) -> Json:
    """A body as JSON, or else as text."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


class Retries:
    """Shared by all the calls of one step. With no `patience`, which is `budget.outage`, a person is waiting."""

    def __init__(self, patience: float | None = None, time_left: float = math.inf) -> None:
        self.interactive = patience is None
        self.trouble: str | None = None  # Why the step waits, for `strop status`.
        self._patience = INTERACTIVE_PATIENCE if patience is None else patience
        self._is_serverless = self.interactive and allowlists.is_serverless()
        self._deadline = time.monotonic() + time_left
        self._since: tuple[float, datetime] | None = None

    def note_progress(self) -> None:
        self._since = self.trouble = None

    def note_fault(self, fault: RetryLaterError) -> None:
        """Raises OutageError once it is time to give up."""
        now = time.monotonic()
        self._since = self._since or (now, datetime.now(UTC))
        patience = RATE_LIMIT_PATIENCE if self._is_serverless and fault.rate_limit else self._patience
        limit = spoken(patience) + ("" if self.interactive else " (`budget.outage`)")
        if now - self._since[0] >= patience:
            raise OutageError(f"Gave up on the model after {limit} with no progress. {fault}")
        if now >= self._deadline:
            raise OutageError(f"Gave up on the model, since `budget.time` ran out while it was failing. {fault}")
        end = self._since[1] + timedelta(seconds=patience)
        until = f"until {end:%H:%M} UTC, which is {limit} with no progress"
        self.trouble = f"waiting to try again {until}. {fault}"


class Backoff:
    """The pauses between the attempts at one call, or at one run."""

    def __init__(self, retries: Retries) -> None:
        self._retries = retries
        self._fault: RetryLaterError | None = None
        self._pause = FIRST_PAUSE
        self._resume = 0.0

    def failed(self, fault: RetryLaterError) -> None:
        log.warning("Will try again: %s", fault)
        # The random part keeps calls that were refused together from coming back together.
        self._resume = time.monotonic() + max(fault.after or 0, self._pause) + random.uniform(0, self._pause / 2)
        self._fault, self._pause = fault, min(2 * self._pause, LONGEST_PAUSE)

    async def wait(self, abandoned: Callable[[], bool] = lambda: False) -> None:
        """Return when the next attempt is due. Raises OutageError, or the last fault if nobody wants the answer."""
        if not self._fault:
            return
        with drain.idle():
            while not abandoned():
                self._retries.note_fault(self._fault)
                if (left := self._resume - time.monotonic()) <= 0:
                    return
                await asyncio.sleep(min(left, POLL))
        raise self._fault
