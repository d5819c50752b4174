"""Failures, in OpenAI's shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from treedraft.errors import ContextLengthError, TreedraftError
from treedraft.server.writing import to_json

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_LONGEST_MESSAGE = 2000  # a template's or a grammar's error may quote the whole request
_MEMBER = re.compile(r"str|(list|dict)\[.*")  # pydantic's names for the members of a union
_SHOULD = "Input should be a valid "


class ApiError(HTTPException):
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
    if isinstance(error, ClientDisconnect):
        return ApiError(499, "The client has gone.")
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, TreedraftError):
        is_too_long = isinstance(error, ContextLengthError)
        return ApiError(400, str(error), code="context_length_exceeded" if is_too_long else None)
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def invalid_field(problems: Sequence[Mapping[str, Any]]) -> str:
    """The first field that pydantic objects to. If it may have several types, there is a problem for each."""
    field, *inner = problems[0]["loc"]
    own, message = [each for each in problems if each["loc"][0] == field], problems[0]["msg"]
    if len(own) > 1 and all(len(each["loc"]) > 1 and _MEMBER.fullmatch(str(each["loc"][1])) for each in own):
        if meant := [each for each in own if len(each["loc"]) > 2 or not each["type"].endswith("_type")]:
            inner, message = meant[0]["loc"][2:], meant[0]["msg"]
        else:
            inner, message = [], _SHOULD + " or ".join(each["msg"].removeprefix(_SHOULD) for each in own)
    return f"{'.'.join(map(str, [field, *inner]))}: {message}."
