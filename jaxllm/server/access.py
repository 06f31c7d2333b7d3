"""Who may use the server."""

import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers

from jaxllm.server.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_key(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    # Digests, so that the time does not tell the key's length either.
    ours, theirs = (hashlib.sha256(each.encode()).digest() for each in (key, given.strip()))
    if not hmac.compare_digest(ours, theirs) or scheme.lower() != "bearer":
        raise ApiError(
            401,
            "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
            code="invalid_api_key",
            headers={"www-authenticate": "Bearer"},
        )


def check_not_from_a_web_page(headers: Headers, on_loopback: bool) -> None:
    """Any page in the user's browser can reach loopback. The browser then names the page in Origin, unless
    the page has pointed its own domain at this machine, and then that domain is the Host.
    """
    if "origin" in headers:
        raise ApiError(403, "a server with no API key refuses web pages; start it with --api-key")
    host = re.sub(r":\d+$", "", headers.get("host", "localhost"))
    if on_loopback and not is_loopback(host):
        raise ApiError(
            403, f"a server with no API key answers as localhost, not as {host!r}; start it with --api-key"
        )
