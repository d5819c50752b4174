"""Failures, in OpenAI's shape."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from treedraft.errors import ContextLengthError, TreedraftError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_LONGEST_MESSAGE = 2000  # a template's or a grammar's error may quote the whole request


class ApiError(HTTPException):
    """An `HTTPException`, because FastAPI lets no other kind out while it reads a body."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message[:_LONGEST_MESSAGE], headers)
        self._code, self._param = code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self._param, "code": self._code}}

    def response(self) -> Response:
        return Response(to_json(self.body), self.status_code, self.headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, RequestValidationError):
        return _invalid_body(error.errors()[0])
    if isinstance(error, TreedraftError):
        is_too_long = isinstance(error, ContextLengthError)
        return ApiError(400, str(error), code="context_length_exceeded" if is_too_long else None)
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def _invalid_body(problem: Mapping[str, Any]) -> ApiError:
    path = problem["loc"][1:]
    if problem["type"] == "json_invalid":
        return ApiError(400, f"The body is not valid JSON at character {path[0]}: {problem['ctx']['error']}.")
    if not path:
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    return ApiError(400, invalid_field(path, problem["msg"]), param=str(path[0]))


def invalid_field(path: Sequence[str | int], problem: str) -> str:
    return f"{'.'.join(map(str, path))}: {problem}."


# ASCII only: that survives lone surrogates, and clients that split a stream at Unicode's line separators.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
