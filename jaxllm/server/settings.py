"""The server's options."""

import dataclasses

from jaxllm.engine.options import check_integer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = dataclasses.field(default=None, repr=False)
    max_body_bytes: int = 4 * 2**20
    max_queue: int = 2048  # Sequences accepted and not yet answered, those running included.

    def __post_init__(self) -> None:
        check_integer("port", self.port, 0, 65535)
        check_integer("max_body_bytes", self.max_body_bytes, 1)
        check_integer("max_queue", self.max_queue, 1)
        if not self.host:
            raise ValueError("host is empty; 0.0.0.0 stands for every interface")
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise ValueError("the API key must be printable ASCII, not empty and with no space at its ends")
