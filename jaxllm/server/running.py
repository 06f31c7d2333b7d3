"""The server as a process: its socket, and uvicorn."""

import asyncio
import contextlib
import gc
import signal
import socket
import sys
from types import FrameType
from typing import Any

import jax
import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from jaxllm.llm import LLM
from jaxllm.server.access import is_loopback
from jaxllm.server.app import create_app
from jaxllm.server.options import ServerOptions

_BACKLOG = 2048
_UNSENT_BYTES = 2**14  # A kernel would queue megabytes, and a slow reader then looks like a stalled one.
_SECONDS_TO_FINISH = 10  # For the requests under way, after Ctrl-C or SIGTERM.
_SECONDS_IDLE = 75  # Longer than clients keep a connection, or one could be closed just as they use it.


def listen(server_options: ServerOptions) -> socket.socket:
    """To be called before a model is loaded, so that a port in use is known at once."""
    family = socket.AF_INET6 if ":" in server_options.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (server_options.host, server_options.port), family=family, backlog=_BACKLOG
        )
    except OSError as error:
        raise ValueError(
            f"cannot listen on port {server_options.port} of {server_options.host}: {error}"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener


def serve(llm: LLM, server_options: ServerOptions, listener: socket.socket) -> None:
    """Answers requests until Ctrl-C or SIGTERM."""
    if jax.process_count() > 1:
        raise ValueError("the server runs on one host, and this JAX program spans several")
    config = uvicorn.Config(
        create_app(llm, server_options),
        http=dropping_stalled_readers(server_options.client_timeout),
        loop="asyncio",  # Its writes let go of the GIL, so the engine's thread seldom waits for long.
        ws="none",
        lifespan="on",
        log_level="warning",
        backlog=_BACKLOG,
        timeout_keep_alive=_SECONDS_IDLE,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    gc.collect()
    gc.freeze()  # Or each full collection would walk all that compilation left, with every stream waiting.
    if not server_options.api_key and not is_loopback(server_options.host):
        print("Warning: with no --api-key, anyone who can reach this port may use it.", file=sys.stderr)
    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    print(f"Serving {server_options.served_model_name} at http://{address}/v1", file=sys.stderr, flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        _Server(config).run([listener])


def dropping_stalled_readers(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's protocol, which on its own waits for ever to write, even to a connection that it closed."""

    class Protocol(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # So that the last bytes of a response count too.

        def pause_writing(self) -> None:
            super().pause_writing()
            self._drop = asyncio.get_running_loop().call_later(seconds, self.transport.abort)

        def resume_writing(self) -> None:
            self._drop.cancel()
            super().resume_writing()

    return Protocol


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own answer to a second Ctrl-C still waits for open connections and for the step."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        message = f"Stopping. Requests under way get {_SECONDS_TO_FINISH} seconds; Ctrl-C leaves at once."
        print(message, file=sys.stderr, flush=True)
        await super().shutdown(sockets)
