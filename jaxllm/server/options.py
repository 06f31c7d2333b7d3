"""The server's options."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxllm.checks import check_integer, check_number
from jaxllm.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = dataclasses.field(default=None, repr=False)
    max_body_bytes: int = 4 * 2**20
    max_queue: int = 2048  # Sequences accepted and not yet answered, those running included.
    max_memory_bytes: int = 2**30  # Of the host, for all requests under way.
    client_timeout: float = 30  # Seconds for which a client may stall, sending or reading.
    allow_special_tokens: bool = False
    # Sampling options for the requests that leave them out.
    chat_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    completion_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_integer("port", self.port, 0, 65535)
        check_integer("max_body_bytes", self.max_body_bytes, 1)
        check_integer("max_queue", self.max_queue, 1)
        check_integer("max_memory_bytes", self.max_memory_bytes, 2**20)
        check_number("client_timeout", self.client_timeout, 0.1, 86400)
        if not self.host:
            raise InputError.of_option("host", "is empty; 0.0.0.0 stands for every interface")
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise InputError.of_option(
                "the API key", "must be printable ASCII, not empty and with no space at its ends", "api_key"
            )
