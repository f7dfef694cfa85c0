"""The web console, as an ASGI app to mount behind your own sign-in."""

from importlib.util import find_spec

if _missing := [name for name in ("jinja2", "starlette", "uvicorn") if find_spec(name) is None]:
    raise ImportError(f"The console needs {_missing[0]!r}, which is not installed. Install `eachturn[console]`.")

from eachturn.console._app import create_app
from eachturn.console._request import User

__all__ = ["User", "create_app"]
