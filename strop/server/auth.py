"""Letting a request in, or refusing it before any of its body is read."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.routing import RouteContext, iter_route_contexts
from starlette.types import ASGIApp, Receive, Scope, Send

from strop.core.safety.key_checks import LONGEST, weakness
from strop.core.values import clip
from strop.errors import InputError, StropError
from strop.server import roles
from strop.server.context import Caller, identify
from strop.server.dashboard import pages
from strop.store import tokens
from strop.store.database import UNREACHABLE

_MAKE_ONE = "Make one with `openssl rand -hex 32`."
_REVOKED = "The token that you signed in with has been revoked. Sign in with a new one in another tab, and try again."


def token() -> str:
    given, path = os.environ.get("STROP_OPERATOR_TOKEN"), os.environ.get("STROP_OPERATOR_TOKEN_FILE")
    if given and path:
        raise InputError("STROP_OPERATOR_TOKEN and STROP_OPERATOR_TOKEN_FILE are both set. Unset one.")
    if path:
        try:
            with Path(path).open(errors="replace") as file:
                given = file.read(2 * LONGEST)
        except OSError as error:
            raise InputError(f"Cannot read the file that STROP_OPERATOR_TOKEN_FILE names: {error.strerror}.") from None
    elif not given:
        raise InputError(f"Set STROP_OPERATOR_TOKEN to the operator's token, or STROP_OPERATOR_TOKEN_FILE. {_MAKE_ONE}")
    if fault := weakness(given.strip()):
        raise InputError(f"The token in STROP_OPERATOR_TOKEN{'_FILE' if path else ''} {fault}. {_MAKE_ONE}")
    return given.strip()


class Auth:
    """It stands before the router, so no route can forget to ask. Routes find the caller in the request's state."""

    def __init__(self, app: ASGIApp, api: FastAPI, answer: Callable[[Request, Exception], Awaitable[Response]]) -> None:
        self._app, self._api, self._answer = app, api, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not scope["path"].startswith("/static/"):
            request = Request(scope)
            try:
                request.state.caller = await self._admit(request)
            except (HTTPException, StropError, *UNREACHABLE) as error:
                return await (await self._answer(request, error))(scope, receive, send)
        return await self._app(scope, receive, send)

    @cached_property
    def _routes(self) -> list[RouteContext]:
        return [route for route in iter_route_contexts(self._api.routes) if route.methods]

    def _match(self, method: str, path: str) -> tuple[str | None, dict[str, str]]:
        """The route that the router will pick, as `roles` names it, and the values in its path."""
        for route in self._routes:
            if method in (route.methods or ()) and (found := route.path_regex.match(path)):
                values = found.groupdict()
                return f"{method} {route.path}".replace("{action}", values.get("action", "")), values
        return None, {}

    async def _admit(self, request: Request) -> Caller | None:
        path = request.scope["path"]
        route, values = self._match(request.method, path)
        if route in roles.OPEN:
            return None
        is_page = not path.startswith(("/v1/", "/metrics"))
        claim = await _claim(request, is_page=is_page)
        claim = replace(claim, workspace=values.get("workspace", claim.workspace))
        services = request.app.state.services
        try:
            caller = await identify(services, claim)
        except HTTPException as error:
            if error.status_code == 401 and is_page and "authorization" not in request.headers:
                raise HTTPException(401, _REVOKED) from None
            raise
        services.rates.count(caller.token_hash)
        if route is None:  # the router answers 404 or 405
            return None
        if caller.token and (why := roles.refusal(caller.token.role, route)):
            raise HTTPException(403, why)
        if caller.only_agent not in (None, values.get("agent", caller.only_agent)):
            raise HTTPException(403, f"This token is for the agent {caller.only_agent} only.")
        return caller


async def _claim(request: Request, *, is_page: bool) -> tokens.Claim:
    """A cookie opens pages only. The API's routes never read it."""
    headers = request.headers
    if is_page and (cookie := request.cookies.get(pages.cookie_name(request))):
        await pages.same_origin(request)
        if claim := await tokens.find_sign_in(request.app.state.services.pool, cookie):
            return claim
    if is_page and "authorization" not in headers:
        raise HTTPException(401, "You are signed out. Sign in again in another tab, and then try this once more.")
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    name = clip("".join(filter(str.isprintable, unquote(headers.get("strop-user", "")))), 100)
    hashed = tokens.hashed(secret.strip() if scheme.lower() == "bearer" else "")
    return tokens.Claim(hashed, headers.get("strop-workspace"), name)
