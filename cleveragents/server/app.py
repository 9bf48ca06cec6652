"""The HTTP server: API routes and the review page's static files, behind `SecurityMiddleware`, on loopback."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Body, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from cleveragents import __version__
from cleveragents.api import Client
from cleveragents.core.errors import EXIT_USAGE, Error
from cleveragents.core.redaction import redact_text
from cleveragents.server import guard, routes, streams

STATIC_DIRECTORY = Path(__file__).parent / "static"
EVENT_STREAM_CONTENT = {"text/event-stream": {"schema": {"type": "string"}}}
SCHEMA_HINT = "GET /openapi.json describes the API."


def create_listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        hint = "Choose another with --port, or omit --port to use a free one."
        raise Error("port_taken", f"Port {port} cannot be used: {error.strerror}.", hint) from None


def serve_http(client: Client, listener: socket.socket, credentials: guard.ServerCredentials) -> None:
    """Serve on `listener` until a signal arrives, then finish the requests in progress, such as an apply."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # otherwise a body waits for the ACK of its headers
    api_app = _create_app(client, credentials, lambda: server.should_exit)
    app = guard.SecurityMiddleware(api_app, credentials, listener.getsockname()[1])
    config = uvicorn.Config(
        app, ws="none", lifespan="off", log_level="error", access_log=False, proxy_headers=False, server_header=False
    )
    server: uvicorn.Server = uvicorn.Server(config)
    server.run([listener])


def _create_app(client: Client, credentials: guard.ServerCredentials, is_closing: Callable[[], bool]) -> FastAPI:
    app = FastAPI(
        title="CleverAgents",
        version=__version__,
        description="Start, follow, review and apply the plans of one repo. `{id}` is a plan's id or name.",
        openapi_url=None,  # also disables the documentation pages, which load scripts from the internet
        generate_unique_id_function=lambda route: route.name,
        max_body_size=guard.MAX_BODY_BYTES,  # for requests without Content-Length
        # OTEL_* environment variables are meant for plans, not for this server.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.client, app.state.is_closing = client, is_closing
    app.state.summary_poller = streams.SharedSummaryPoller(client)
    bearer_scheme = Depends(HTTPBearer(auto_error=False))  # for the schema only; the middleware checks the token
    for router in (routes.router, streams.router):
        app.include_router(router, dependencies=[bearer_scheme, Depends(_reject_unknown_query_keys)])
    for exception_type in (Error, RequestValidationError, HTTPException, OSError, Exception):
        app.add_exception_handler(exception_type, _handle_exception)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/openapi.json", include_in_schema=False)
    def get_schema() -> Response:
        document = app.openapi()
        # FastAPI describes streams with OpenAPI 3.2 keywords, which are invalid in a 3.1 document.
        for path in ("/events", "/runs/{id}/events"):
            document["paths"][path]["get"]["responses"]["200"]["content"] = EVENT_STREAM_CONTENT
        return JSONResponse(document)

    @app.post("/session", include_in_schema=False)
    async def create_session(code: Annotated[str, Body(embed=True)]) -> Response:
        if not credentials.redeem_login_code(code):
            return guard.create_unauthorized_response()
        return JSONResponse({"token": credentials.token})

    return app


async def _reject_unknown_query_keys(request: Request) -> None:
    """Raise `bad_usage` for an undeclared query key. Otherwise `apply?revision=OLD` would apply the latest revision."""
    route = request.scope["route"].dependant
    declared_keys = {field.alias for dependant in (route, *route.dependencies) for field in dependant.query_params}
    if unknown_keys := request.query_params.keys() - declared_keys:
        message = redact_text(f"This route has no query parameter {min(unknown_keys)!r}.")
        raise Error("bad_usage", message, f"A POST takes a JSON body. {SCHEMA_HINT}", EXIT_USAGE)


def _get_status_code(error: Error) -> int:
    if error.code == "not_permitted":
        return 403
    if error.code.startswith("no_such_"):
        return 404
    return 400 if error.exit_code == EXIT_USAGE else 409


async def _handle_exception(_request: Request, error: Exception) -> Response:
    match error:
        case Error():
            return guard.create_error_response(_get_status_code(error), error.code, error.message, error.hint)
        case RequestValidationError():
            problems = [f"{'.'.join(map(str, item['loc']))[:100]}: {item['msg']}" for item in error.errors()[:10]]
            return guard.create_error_response(400, "bad_usage", redact_text("; ".join(problems)), SCHEMA_HINT)
        case HTTPException():
            code = "too_large" if error.status_code == 413 else "bad_usage"
            return guard.create_error_response(error.status_code, code, f"{error.detail}.", SCHEMA_HINT)
        case OSError():
            hint = "Nothing is lost. Fix the cause and try again."
            return guard.create_error_response(500, "system_error", redact_text(str(error)), hint)
    hint = "Your plans are safe. This is a bug in CleverAgents: report it with the traceback in the server's output."
    return guard.create_error_response(500, "internal_error", redact_text(f"{type(error).__name__}: {error}"), hint)
