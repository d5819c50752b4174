"""Checks made before a request's body has been read."""

import hashlib
import secrets

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treedraft.server.errors import ApiError


class Guards:
    """Middleware for the API key and the size of bodies."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_body_bytes: int) -> None:
        self._app, self._max_body_bytes = app, max_body_bytes
        self._digest = None if api_key is None else _digest(api_key.encode(errors="surrogateescape"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, size = dict(scope["headers"]), 0

        async def receive_within_limit() -> Message:  # a chunked body states no length
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._max_body_bytes:
                raise self._too_large()
            return message

        if scope["path"] != "/health" and not self._is_allowed(headers.get(b"authorization", b"")):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            error = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            await error.response()(scope, receive, send)
        elif int(headers.get(b"content-length", 0)) > self._max_body_bytes:
            await self._too_large().response()(scope, receive, send)
        else:
            await self._app(scope, receive_within_limit, send)

    def _is_allowed(self, authorization: bytes) -> bool:
        if self._digest is None:
            return True
        scheme, _, key = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and secrets.compare_digest(_digest(key.strip()), self._digest)

    def _too_large(self) -> ApiError:
        message = f"The body is over {self._max_body_bytes:,} bytes. Shorten it, or raise --max-body-bytes."
        return ApiError(413, message, code="request_too_large")


def _digest(key: bytes) -> bytes:
    """Of one length, so that comparing gives away nothing about the key's."""
    return hashlib.sha256(key).digest()
