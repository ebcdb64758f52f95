"""Naming each request's agent and trace in the logs, and giving intake a span for cycles to link to."""

import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strop.core.agent.fields import NAME
from strop.telemetry import spans

_AGENT = re.compile(r"/(?:v1/agents|w/(?P<workspace>[^/]+))/(?P<agent>[^/]+)")
_INTAKE = re.compile(r"/v1/agents/[^/]+/(feedback|runs|outcomes|imports)")


class Observed:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        spans.enter(_place(scope))
        intake = spans.tracer and scope["method"] == "POST" and _INTAKE.fullmatch(scope["path"])
        if not intake:
            return await self._app(scope, receive, send)
        route = f"/v1/agents/{{agent}}/{intake[1]}"
        with spans.span(f"POST {route}", {"http.request.method": "POST", "http.route": route}, "SERVER") as span:

            async def noting(message: Message) -> None:
                if message["type"] == "http.response.start":
                    span.set({"http.response.status_code": message["status"]})
                    if message["status"] >= 500:
                        span.fail(str(message["status"]))
                await send(message)

            return await self._app(scope, receive, noting)


def _place(scope: Scope) -> spans.Place:
    headers = Headers(scope=scope)
    point = spans.Point.parse(headers.get("traceparent"))
    named = _AGENT.match(scope["path"])
    if not named or not NAME.fullmatch(named["agent"]):
        return spans.Place(point=point)
    workspace = named["workspace"] or headers.get("strop-workspace", "")  # without either, the token decides
    return spans.Place(workspace if NAME.fullmatch(workspace) else None, named["agent"], point=point)
