"""The private names of aiohttp."""

from typing import Any

REQUEST_METHOD = "_request"


def full_url(session: Any, url: Any) -> str:
    return str(session._build_url(url))
