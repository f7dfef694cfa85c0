"""Serving the console on loopback, to whoever has the token that was made at launch."""

import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp

from eachturn.console._middleware import Authorize
from eachturn.console._request import User
from eachturn.errors import SetupError

_USUAL_PORT = 8321


@contextmanager
def serving(
    build: Callable[[Authorize], ASGIApp], user: User, *, port: int | None = None, token: str | None = None
) -> Iterator[str]:
    """Serves from a thread the app that `build` makes from the token's hook, and yields the link that signs in.

    The calling thread stays free. Pass `token` to keep a browser signed in across a restart.
    """
    token = token or secrets.token_urlsafe(32)
    with _listening(port) as listener:
        port = listener.getsockname()[1]
        # No access log: addresses hold the token, and what people search for.
        config = uvicorn.Config(
            build(_by_token(token, user, f"eachturn_token_{port}")),
            access_log=False,
            log_config=None,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="console", daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{port}/?token={token}"
        finally:
            server.should_exit = True
            thread.join(5)


def _listening(port: int | None) -> socket.socket:
    if port is None:
        with suppress(SetupError):
            return _listening(_USUAL_PORT)
    try:
        return socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        raise SetupError(f"Port {port} cannot be used: {error.strerror}. Give another, or leave it out.") from None


def _by_token(token: str, user: User, cookie: str) -> Authorize:
    def is_token(given: str) -> bool:
        return secrets.compare_digest(given.encode(), token.encode())

    def authorize(request: Request) -> User | Response:
        if is_token(request.query_params.get("token", "")):
            # The token moves to a cookie, so that the address bar holds a link that is safe to share.
            response = RedirectResponse(request.url.remove_query_params("token"), 303)
            response.set_cookie(cookie, token, httponly=True, samesite="strict")
            return response
        if is_token(request.cookies.get(cookie, "")):
            return user
        raise HTTPException(403, "Open the link that eachturn printed in the terminal. It is new at each launch.")

    return authorize
