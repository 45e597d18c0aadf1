"""Cookie-based session lookup, file access control and session expiry."""

import secrets
import threading
import time
from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .session import AppContext, Session
from .widgets import FILE_ROUTE

SESSION_TTL_HOURS = 24
COOKIE_NAME = "videocontrolnet-session"
COOKIE_MAX_AGE = 365 * 24 * 3600  # seconds; must exceed the lifetime of a session


class SessionStore:
    def __init__(self, context: AppContext) -> None:
        self._context, self._lock = context, threading.Lock()
        self.by_token: dict[str, Session] = {}  # the token is the cookie value

    def get_or_create(self, token: str) -> Session:
        with self._lock:
            if token not in self.by_token:
                self.by_token[token] = Session(self._context)
            self.by_token[token].last_access_time = time.monotonic()
            return self.by_token[token]

    def delete_expired(self) -> None:
        """The TTL starts at the last request or at the end of the last task, whichever is later."""
        with self._lock:
            for token, session in list(self.by_token.items()):
                if session.is_busy:
                    session.last_access_time = time.monotonic()
                elif time.monotonic() - session.last_access_time > SESSION_TTL_HOURS * 3600:
                    self.by_token.pop(token).delete_data()


class SessionMiddleware:
    """Sets the session cookie and `request.state.session`, and restricts file requests to the session's directory."""

    def __init__(self, app: ASGIApp, sessions: SessionStore) -> None:
        self._app, self._sessions = app, sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = HTTPConnection(scope), scope["path"]
        token = request.cookies.get(COOKIE_NAME)
        session = request.state.session = self._sessions.get_or_create(token) if token else None
        _, is_file, file_path = path.partition(FILE_ROUTE)
        if is_file and not (session and Path(file_path[1:]).resolve().is_relative_to(session.directory)):
            return await Response(status_code=404)(scope, receive, send)
        if session is None and (path.startswith("/session/") or scope["method"] == "POST"):
            return await Response(status_code=401)(scope, receive, send)

        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = _format_cookie(request, token or secrets.token_urlsafe())
                MutableHeaders(scope=message).append("Set-Cookie", cookie)
            await send(message)

        await self._app(scope, receive, send_with_cookie if path == "/" else send)


def _format_cookie(request: HTTPConnection, token: str) -> str:
    # A Hugging Face Space embeds the page in a cross-site iframe, where browsers accept only partitioned cookies.
    is_secure = request.headers.get("x-forwarded-proto", request.url.scheme).startswith("https")
    attributes = "SameSite=None; Secure; Partitioned" if is_secure else "SameSite=Lax"
    return f"{COOKIE_NAME}={token}; Max-Age={COOKIE_MAX_AGE}; Path=/; HttpOnly; {attributes}"
