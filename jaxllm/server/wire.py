"""Responses as bytes: JSON, and server-sent events."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi.responses import Response
from starlette.types import Send

# ASCII, since a message may quote half of a surrogate pair.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


class EventStream:
    def __init__(self, send: Send) -> None:
        self._send, self.started = send, False

    async def start(self) -> None:
        self.started = True
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, events: list[Any], last: bool = False) -> None:
        """All in one write. It waits while the client is behind."""
        text = "".join([f"data: {_encode(event)}\n\n" for event in events])
        if body := text + "data: [DONE]\n\n" * last:
            await self._send({"type": "http.response.body", "body": body.encode(), "more_body": not last})
