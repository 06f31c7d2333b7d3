"""Errors in OpenAI's shape."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi.responses import Response
from starlette.exceptions import HTTPException

from jaxllm.errors import ContextLengthError, InputError, field_of
from jaxllm.server.wire import json_response

_LONGEST_MESSAGE = 2000  # A message can quote the request.


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.code, self.param, self.headers = status, code, param, headers

    @staticmethod
    def of(error: BaseException, prompts: str | None = None) -> "ApiError":
        """A new error, with no traceback. Throughout the package, a `ValueError` is the caller's fault.

        `prompts` is the field of the body that has them.
        """
        if isinstance(error, ApiError):
            return ApiError(
                error.status, str(error), code=error.code, param=error.param, headers=error.headers
            )
        if isinstance(error, HTTPException):
            return ApiError(error.status_code, error.detail, headers=error.headers)
        if isinstance(error, asyncio.CancelledError):  # How uvicorn ends what outlasts its shutdown.
            return ApiError(503, "the server was stopped before this request ended")
        if isinstance(error, ValueError):
            code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
            in_prompts = isinstance(error, InputError) and error.index is not None
            return ApiError(
                400, str(error), code=code, param=field_of(error) or (prompts if in_prompts else None)
            )
        return ApiError(500, f"{type(error).__name__}: {error}")

    @property
    def body(self) -> dict[str, Any]:
        kind = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)
