"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from treedraft import __version__
from treedraft.errors import TreedraftError
from treedraft.server.bodies import Body, ChatBody, CompletionBody
from treedraft.server.chat import chat_choices
from treedraft.server.choices import Choice
from treedraft.server.completions import completion_choices
from treedraft.server.errors import as_api_error
from treedraft.server.exchange import Exchange
from treedraft.server.guards import Guards
from treedraft.server.limits import check_limits
from treedraft.server.link import Link
from treedraft.server.metrics import Metrics
from treedraft.server.model import ServedModel

_B = TypeVar("_B", bound=Body)


def make_app(model: ServedModel, link: Link, metrics: Metrics, api_key: str | None, max_body_bytes: int) -> FastAPI:
    # FastAPI's pages of docs load their scripts from other hosts.
    app = FastAPI(title="treedraft", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(Guards, api_key=api_key, max_body_bytes=max_body_bytes)
    for kind in (HTTPException, RequestValidationError, TreedraftError, Exception):
        app.add_exception_handler(kind, _answer_error)
    for status in (404, 405):
        app.add_exception_handler(status, _answer_no_route)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "treedraft"}
    card["max_model_len"] = model.max_model_len

    async def answer(body: _B, prepare: Callable[[ServedModel, _B], list[Choice]]) -> Response:
        arrived_at = time.monotonic()
        model.check_name(body.model)
        check_limits(model, body)
        choices = await asyncio.to_thread(prepare, model, body)  # a long text or a large schema would stall streams
        return Exchange(link, model.name, body, choices, arrived_at)

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody) -> Response:
        return await answer(body, chat_choices)

    @app.post("/v1/completions")
    async def complete(body: CompletionBody) -> Response:
        return await answer(body, completion_choices)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> dict[str, Any]:
        model.check_name(name)
        return card

    @app.get("/health")
    async def health() -> Response:
        link.check_open()
        return Response()

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()


async def _answer_no_route(request: Request, error: Exception) -> Response:
    """Clients show only the message, and a base URL without /v1 is the usual cause."""
    refusal = as_api_error(error)
    if refusal is not error:  # the router's own, which says no more than "Not Found"
        routes = [f"{method} {each.path_format}" for each in request.app.routes for method in each.methods - {"HEAD"}]
        refusal.detail = f"There is no {request.method} {request.scope['path'][:200]}. Use {', '.join(routes)}."
    return refusal.response()
