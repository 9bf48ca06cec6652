"""Access control for the HTTP server, since any web page and any local user can reach a loopback port."""

import secrets
from dataclasses import dataclass, field

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 2 * 2**20
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
SECURITY_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, a browser may give our own requests a null Origin
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass
class ServerCredentials:
    token: str
    _login_codes: set[str] = field(default_factory=set)

    def create_login_code(self) -> str:
        """Return a single-use code for links, which keeps the token out of a browser's command line and history."""
        self._login_codes.add(code := secrets.token_urlsafe(24))
        return code

    def redeem_login_code(self, login_code: str) -> bool:
        matching_codes = {code for code in self._login_codes if _is_same_secret(code, login_code)}
        self._login_codes -= matching_codes
        return bool(matching_codes)


@dataclass
class SecurityMiddleware:
    app: ASGIApp
    credentials: ServerCredentials
    port: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        handler = self._validate_request(scope["path"], Headers(scope=scope)) or self.app
        await handler(scope, receive, send_with_headers)

    def _validate_request(self, path: str, headers: Headers) -> JSONResponse | None:
        host = headers.get("host", "").lower()
        if host not in (f"127.0.0.1:{self.port}", f"localhost:{self.port}"):
            hint = f"Use http://127.0.0.1:{self.port}."
            return create_error_response(403, "bad_host", "The Host header does not name this server.", hint)
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return create_error_response(403, "bad_origin", "Cross-origin requests are denied.", "Use the review page.")
        # Static files contain no repo data, and a browser requests them before it has the token.
        is_public = path in ("/", "/session") or path.startswith("/static/")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not is_public and not (scheme.lower() == "bearer" and _is_same_secret(token, self.credentials.token)):
            return create_unauthorized_response()
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return create_error_response(413, "too_large", "The request is over 2 MiB.", "Commit long text as a file.")
        return None


def create_error_response(status_code: int, code: str, message: str, hint: str) -> JSONResponse:
    # A path or ref name from git may be invalid UTF-8.
    message, hint = (text.encode(errors="replace").decode() for text in (message, hint))
    return JSONResponse({"error": {"code": code, "message": message, "hint": hint}}, status_code)


def create_unauthorized_response() -> JSONResponse:
    hint = "Send the one that `cleveragents serve` printed, as `Authorization: Bearer TOKEN`."
    response = create_error_response(401, "bad_token", "The token is missing or wrong.", hint)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _is_same_secret(first: str, second: str) -> bool:
    return secrets.compare_digest(first.encode(errors="replace"), second.encode(errors="replace"))
