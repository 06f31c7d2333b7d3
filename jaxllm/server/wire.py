"""Responses as bytes: JSON, and server-sent events.

An answer can be hundreds of megabytes. Its long lists are iterators, and it is written a slice at a time.
"""

import asyncio
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fastapi.responses import Response
from starlette.types import Send

_SLICE = 2**15  # Bytes.
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]

# ASCII, since a message may quote half of a surrogate pair.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=list).encode


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


class Writer:
    """Writes one successful response, whole or as events. It waits while the client is behind."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = self.streams = False

    async def whole(self, content: Any) -> None:
        slices = _slices(_encode_lazily(content))
        first = next(slices)
        length = [(b"content-length", b"%d" % len(first))] if len(first) < _SLICE else []
        await self._start([(b"content-type", b"application/json"), *length])
        await self._write(first, slices, last=True)

    async def start_events(self) -> None:
        self.streams = True
        await self._start(_EVENT_HEADERS)

    async def events(self, events: Iterable[Any], last: bool = False) -> None:
        """Small events share a write, and none is split between two."""
        slices = _slices(_framed(events, last))
        await self._write(next(slices), slices, last)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self.started = True

    async def _write(self, body: bytes, rest: Iterator[bytes], last: bool) -> None:
        for following in rest:
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
            await asyncio.sleep(0)  # Other clients get their turn.
            body = following
        if body or last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})


def _framed(events: Iterable[Any], last: bool) -> Iterator[str]:
    for event in events:
        yield f"data: {_encode(event)}\n\n"
    if last:
        yield "data: [DONE]\n\n"


def _encode_lazily(value: Any) -> Iterator[str]:
    if isinstance(value, Iterator):
        yield "["
        for place, item in enumerate(value):
            yield "," if place else ""
            yield from _encode_lazily(item)
        yield "]"
    elif isinstance(value, dict) and any(isinstance(item, Iterator | dict) for item in value.values()):
        for place, (key, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{_encode(key)}:"
            yield from _encode_lazily(item)
        yield "}"
    else:
        yield _encode(value)


def _slices(texts: Iterable[str]) -> Iterator[bytes]:
    """The last is short, or even empty, and the others are not."""
    gathered = bytearray()
    for text in texts:
        gathered += text.encode()
        if len(gathered) >= _SLICE:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)
