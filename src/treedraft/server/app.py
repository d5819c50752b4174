"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from treedraft import __version__
from treedraft.errors import TreedraftError
from treedraft.protocols.base import WireFormat, Writer
from treedraft.protocols.bodies import Body, CompletionBody
from treedraft.protocols.choices import Choice
from treedraft.protocols.errors import ApiError, validated
from treedraft.protocols.messages import Messages
from treedraft.protocols.model import ServedModel
from treedraft.protocols.registry import ROUTES
from treedraft.protocols.tokens import DetokenizeBody, TokenizeBody, Tokens, read_tokenize
from treedraft.protocols.writing import Json, to_json
from treedraft.server.admin import add_admin_routes
from treedraft.server.admission import Admission
from treedraft.server.engine_client import EngineClient
from treedraft.server.limits import check_limits, check_priority
from treedraft.server.metrics import Metrics
from treedraft.server.middleware import AuthAndLimits
from treedraft.server.reading import LARGE_BODY, read_fields
from treedraft.server.refusals import as_api_error, error_response
from treedraft.server.response import GenerationResponse
from treedraft.server.settings import ServerSettings

_T = TypeVar("_T")
_B = TypeVar("_B", bound=Body | TokenizeBody | DetokenizeBody)


def make_app(
    model: ServedModel, engine: EngineClient, metrics: Metrics, settings: ServerSettings, address: str
) -> FastAPI:
    # FastAPI's pages of docs load their scripts from other hosts.
    app = FastAPI(title="treedraft", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(AuthAndLimits, settings=settings, address=address)
    if origins := settings.origins():  # outermost: a preflight has no key, and a page should see why it is refused
        allowed: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, expose_headers=["Retry-After"], **allowed)
    for kind in (ApiError, HTTPException, ClientDisconnect, TreedraftError, Exception):
        app.add_exception_handler(kind, _answer_error)
    for status in (404, 405):
        app.add_exception_handler(status, _answer_no_route)
    card = {"object": "model", "created": int(time.time()), "owned_by": "treedraft"}
    card["max_model_len"] = model.max_model_len
    # Anthropic's clients read these, and the display name.
    card |= {"type": "model", "lifecycle": "active", "created_at": datetime.now(UTC).isoformat(timespec="seconds")}
    cards = {name: {"id": name, "display_name": name} | card for name in model.names}

    admission, tokens = Admission(settings.max_queue, settings.max_held_tokens), Tokens(model)
    has_several_keys = len(settings.api_keys()) > 1
    large_bodies = asyncio.Semaphore(2)  # they take turns, so that together they fill neither memory nor the threads

    async def read(request: Request, use: Callable[[Json], _T]) -> _T:
        """In a thread, since a long text or a large schema would stall streams."""
        content = b"".join([part async for part in request.stream()])
        request.state.arrived_at, kind = time.monotonic(), request.headers.get("content-type", "")
        async with large_bodies if len(content) > LARGE_BODY else contextlib.nullcontext():
            return await asyncio.to_thread(lambda: use(read_fields(content, kind, settings.max_body_bytes)))

    async def answer(request: Request, make: Callable[[Json], Json]) -> Response:
        return Response(await read(request, lambda fields: to_json(make(fields))), media_type="application/json")

    def checked(body: _B) -> _B:
        model.check_name(body.model)
        if isinstance(body, Body):
            check_limits(model, body)
            check_priority(body, settings.scheduling_policy)
        return body

    def add_route(kind: type[WireFormat]) -> None:
        @app.post(kind.path, name=kind.__name__.lower(), openapi_extra=_taking(kind.schema))
        async def generate(request: Request) -> Response:
            def prepare(fields: Json) -> tuple[Writer, Body, list[Choice]]:
                body = checked((asked := kind(fields)).body)
                body.sent_with(request.auth)
                choices = admission.collect(asked.choices(model))
                if isinstance(body, CompletionBody) and body.echo and body.logprobs is not None:
                    model.spellings.learn(token for choice in choices[:: body.n] for token in choice.job.request.tokens)
                return asked.writer(model, choices), body, choices

            client = request.auth if has_several_keys else object()  # with one key, all clients look alike
            prepared = await read(request, prepare)
            return GenerationResponse(engine, admission, client, *prepared, request.state.arrived_at)

    for route in ROUTES.values():
        add_route(route)

    @app.post(f"{Messages.path}/count_tokens", openapi_extra=_taking(Messages.schema))
    async def count_tokens(request: Request) -> Response:
        def make(fields: Json) -> Json:
            return {"input_tokens": len(tokens.encode(checked(Messages(fields).body)))}

        return await answer(request, make)

    @app.post("/tokenize", openapi_extra=_taking(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        def make(fields: Json) -> Json:
            body, with_names = read_tokenize(fields)
            return tokens.tokenize(checked(body), with_names)

        return await answer(request, make)

    @app.post("/detokenize", openapi_extra=_taking(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        return await answer(request, lambda fields: tokens.detokenize(checked(validated(DetokenizeBody, fields))))

    @app.get("/tokenizer_info")
    async def describe_tokenizer() -> dict[str, Any]:
        return tokens.info()

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": list(cards.values()), "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        model.check_name(name)
        return cards[name or model.name]

    @app.get("/health")
    async def health() -> Response:
        engine.check_open()
        return Response()

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    if settings.admin_routes:
        add_admin_routes(app, engine)
    return app


def _taking(kind: type[BaseModel]) -> dict[str, Any]:
    """The routes read their own bodies, since FastAPI would do so on the event loop."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": kind.model_json_schema()}}}}


async def _answer_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


async def _answer_no_route(request: Request, error: Exception) -> Response:
    """Clients show only the message, and a base URL without /v1 is the usual cause."""
    refusal = as_api_error(error)
    if refusal is not error:  # the router's own, which says no more than "Not Found"
        routes = [f"{method} {each.path_format}" for each in request.app.routes for method in each.methods - {"HEAD"}]
        refusal.code = "unknown_route"
        refusal.detail = f"There is no {request.method} {request.scope['path'][:200]}. Use {', '.join(routes)}."
    return error_response(refusal, request.scope)
