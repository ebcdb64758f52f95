"""The HTTP API, put together. Every error is {"error": "<what is wrong, and the fix>"}."""

import logging

import asyncpg
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from temporalio.service import RPCError

import strop
from strop.core import validation
from strop.core.values import storable
from strop.errors import InputError, NotFoundError, RefusedError, StropError, TooLargeError
from strop.server import dashboard, openapi
from strop.server.auth import Auth
from strop.server.body_limits import BodyLimit
from strop.server.context import Services
from strop.server.routes import (
    audit,
    control,
    explaining,
    histories,
    intake,
    monitoring,
    otlp,
    problems,
    records,
    registering,
    retention,
    routing,
    spot_checks,
    status,
    tell,
    watches,
    workspace,
)
from strop.store.database import BUSY, UNREACHABLE

# `control` comes last, since its last route takes any action.
_ROUTES = (
    intake,
    otlp,
    watches,
    records,
    status,
    histories,
    explaining,
    routing,
    spot_checks,
    problems,
    tell,
    workspace,
    audit,
    retention,
    monitoring,
    registering,
    control,
)
_STATUS = (
    (NotFoundError, 404),
    (RefusedError, 409),
    (TooLargeError, 413),
    (InputError, 422),
    (StropError, 503),
)


def create(services: Services) -> FastAPI:
    app = FastAPI(title="Strop", version=strop.__version__, docs_url=None, redoc_url=None)
    app.state.services = services
    app.add_middleware(BodyLimit)
    app.add_middleware(Auth, api=app, answer=_as_response)
    for routes in _ROUTES:
        app.include_router(routes.router)
    dashboard.install(app)
    known = (StropError, HTTPException, RequestValidationError, RPCError, ClientDisconnect, *UNREACHABLE)
    for kind in (*known, Exception):
        app.add_exception_handler(kind, _as_response)
    openapi.complete(app)
    return app


async def _as_response(request: Request, error: Exception) -> Response:
    status, message = _explain(error)
    if dashboard.wants_a_page(request):
        return dashboard.error_page(request, status, storable(message))
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse({"error": storable(message)}, status, headers)


def _explain(error: Exception) -> tuple[int, str]:
    match error:
        case StropError():
            return next(status for kind, status in _STATUS if isinstance(error, kind)), str(error)
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            return 422, " ".join(map(validation.of_request, error.errors()[:5]))
        case ClientDisconnect():
            return 400, "The request was cut short."
        case asyncpg.DiskFullError():
            return 503, "PostgreSQL's disk is full, and nothing of this request was stored. Free some, and try again."
        case RPCError():
            return 503, f"Temporal does not answer: {error.message}"
        case RuntimeError() if str(error).startswith("Failed client connect"):
            return 503, "Temporal does not answer."
    if isinstance(error, BUSY):
        logging.getLogger("strop").warning("PostgreSQL is busy: %s", error)
        return 503, "PostgreSQL is busy with other work, such as storing a large import. Try again in a moment."
    if isinstance(error, UNREACHABLE):
        logging.getLogger("strop").warning("PostgreSQL does not answer: %s", error)
        return 503, "PostgreSQL does not answer. Try again in a moment."
    return 500, "Strop met an error of its own. The API's log has the details."
