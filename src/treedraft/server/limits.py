"""What a client may not ask for, though the owner of a batch file may."""

from treedraft.common import checks
from treedraft.protocols.bodies import MAX_TOOLS, Body, ChatBody, CompletionBody
from treedraft.protocols.errors import ApiError
from treedraft.protocols.model import ServedModel
from treedraft.protocols.writing import MOST_DEPTH, depth_of
from treedraft.text.history import ROLES

_MAX_N = 128
_MAX_SAMPLES = 1024  # prompts times n
_MAX_STOPS, _MAX_STOP_LENGTH = 32, 256
_MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
_MAX_MESSAGES = 16_384
_MAX_VARIABLES = 256


def check_limits(model: ServedModel, body: Body) -> None:
    _at_most("n", body.n, _MAX_N, "samples")
    _at_most("stop", len(body.stops), _MAX_STOPS, "stop strings")
    _at_most("stop", max(map(len, body.stops), default=0), _MAX_STOP_LENGTH, "characters in a string")
    _at_most("logit_bias", len(body.logit_bias or ()), _MAX_LISTED_TOKENS, "entries")
    _at_most("stop_token_ids", len(body.stop_token_ids or ()), _MAX_LISTED_TOKENS, "entries")
    _at_most("allowed_token_ids", len(body.allowed_token_ids or ()), model.vocab_size, "entries")
    for name in ("response_format", "json_schema", "guided_json", "structured_outputs"):  # they go to the engine too
        _at_most(name, depth_of(getattr(body, name)), MOST_DEPTH, "levels")
    if isinstance(body, CompletionBody):
        _at_most("prompt", len(body.prompts) * body.n, _MAX_SAMPLES, "samples, its prompts times n")
    if isinstance(body, ChatBody):
        _at_most("messages", len(body.messages), _MAX_MESSAGES, "messages")
        _at_most("tools", len(body.tools), MAX_TOOLS, "tools")
        _at_most("chat_template_kwargs", len(body.chat_template_kwargs), _MAX_VARIABLES, "variables")
        for message in body.messages:
            checks.choice("A message's role", message.get("role"), ROLES)
        model.check_variables("chat_template_kwargs", body.chat_template_kwargs)


def check_priority(body: Body, policy: str) -> None:
    """Any client may give way, but one that could overtake could keep all others waiting."""
    if (body.priority or 0) < 0 and policy != "priority":
        message = "A negative priority needs a server with --scheduling-policy priority. Use 0 or more."
        raise ApiError(400, message, code="over_limit", param="priority")


def _at_most(name: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ApiError(400, f"{name} is over the limit of {limit:,} {what}.", code="over_limit", param=name)
