"""The settings of the server, as opposed to those of the engine. The command line derives its flags from this class."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from treedraft.common import checks
from treedraft.errors import TreedraftError
from treedraft.options import described
from treedraft.text.style import THINK_TAGS
from treedraft.text.tool_formats.registry import FORMATS

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+/?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = described("127.0.0.1", "The address to listen on; 0.0.0.0 for every interface.")
    port: int = described(8000, "The port to listen on; 0 for any free one.")
    served_model_name: str | Sequence[str] | None = described(None, "The model's name in the API. Default: as given.")
    api_key: str | Sequence[str] | None = described(
        None, "Required of clients, except for /health. Default: $TREEDRAFT_API_KEY.", is_secret=True
    )
    allowed_host: str | Sequence[str] | None = described(
        None, "A name that Host and Origin may hold, beside localhost. Default: any, unless on loopback without a key."
    )
    allowed_origin: str | Sequence[str] | None = described(
        None, "An origin whose web pages may call the server (CORS), such as https://chat.example.com."
    )
    chat_template: str | None = described(None, "A Jinja file, or a template itself, to replace the model's.")
    default_chat_template_kwargs: Mapping[str, Any] | None = described(
        None, "The chat template's variables, for requests that leave them out."
    )
    tool_call_parser: str = described("auto", f"How the model writes tool calls: auto, {', '.join(FORMATS)} or none.")
    reasoning_parser: str = described(
        "auto", f"How the model marks its reasoning: auto, {', '.join(THINK_TAGS)} or none."
    )
    admin_routes: bool = described(False, "Let clients update the weights, sleep and wake. Needs a key, or loopback.")
    scheduling_policy: str = described("fcfs", "Or priority, which lets a negative priority overtake and preempt.")
    max_body_bytes: int = described(16 * 2**20, "Largest request body.")
    max_queue: int = described(4096, "Most samples running or waiting; requests beyond it get a 429.")
    max_held_tokens: int = described(2**23, "Most tokens in all of one request's samples; a logprob counts as 4.")
    drain_seconds: float = described(30.0, "How long replies under way may go on after SIGTERM.")
    stall_seconds: int = described(120, "How long a client may read nothing of its reply before it is dropped (Linux).")

    def __post_init__(self) -> None:
        for name in ("host", "chat_template"):
            value = getattr(self, name)
            if not (isinstance(value, str) and value) and (value is not None or name == "host"):
                checks.refuse(name, value, "a non-empty string")
        for name in _each(self.served_model_name):
            if not (isinstance(name, str) and name):
                checks.refuse("served_model_name", name, "a non-empty string")
        if not isinstance(variables := self.default_chat_template_kwargs, Mapping | None):
            checks.refuse("default_chat_template_kwargs", variables, 'an object such as {"enable_thinking": false}')
        checks.flag("admin_routes", self.admin_routes)
        checks.integer("port", self.port, 0, 65535)
        checks.choice("tool_call_parser", self.tool_call_parser, ("auto", *FORMATS, "none"))
        checks.choice("reasoning_parser", self.reasoning_parser, ("auto", *THINK_TAGS, "none"))
        checks.choice("scheduling_policy", self.scheduling_policy, ("fcfs", "priority"))
        checks.integer("max_body_bytes", self.max_body_bytes, 1)
        checks.integer("max_queue", self.max_queue, 1)
        checks.integer("max_held_tokens", self.max_held_tokens, 1)
        checks.number("drain_seconds", self.drain_seconds, 0, 86400)
        checks.integer("stall_seconds", self.stall_seconds, 1, 86400)
        read_keys("api_key", self.api_key)
        for name in _each(self.allowed_host):
            if not (isinstance(name, str) and host_name(name)) or set(name) & set("*, "):
                checks.refuse("allowed_host", name, "one name or address, such as chat.example.com")
        for origin in _each(self.allowed_origin):
            if not (isinstance(origin, str) and _ORIGIN.fullmatch(origin)):
                checks.refuse("allowed_origin", origin, "one scheme and host, such as https://chat.example.com")

    def model_names(self) -> list[str]:
        return list(dict.fromkeys(_each(self.served_model_name)))

    def origins(self) -> list[str]:
        """As browsers send them: in lower case, and without a slash or the scheme's own port."""
        given = (origin.lower().removesuffix("/") for origin in _each(self.allowed_origin))
        return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in given]

    def api_keys(self) -> list[str]:
        if self.api_key is None:
            return read_keys("TREEDRAFT_API_KEY", os.environ.get("TREEDRAFT_API_KEY"))
        return read_keys("api_key", self.api_key)

    def check_admin_routes(self, address: str) -> None:
        """`address` is the one that the server is bound to. An allowed host is the sign of a proxy or a tunnel."""
        names = sorted(self.host_names()) if ipaddress.ip_address(address).is_loopback else [self.host]
        if self.admin_routes and names and not self.api_keys():
            raise TreedraftError(
                f"With --admin-routes, anyone who can reach {names[0]} could replace the weights. "
                "Set --api-key, or use --host 127.0.0.1 and no --allowed-host."
            )

    def host_names(self) -> set[str]:
        return set(map(host_name, _each(self.allowed_host)))


def read_keys(source: str, given: str | Sequence[str] | None) -> list[str]:
    """One key on each line. No header can carry the white space around one, and no message may quote one."""
    texts = _each(given)
    if given is not None and not (texts and all(isinstance(text, str) and text.strip() for text in texts)):
        raise TreedraftError(f"{source} holds an empty key, or one that is not text. Give a key, or leave it unset.")
    return list(dict.fromkeys(key for text in texts for line in text.split("\n") if (key := line.strip())))


def host_name(address: str) -> str:
    """Without any scheme or port, in lower case; empty if there is none."""
    with contextlib.suppress(ValueError):
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    return ""


def _each(given: str | Sequence[str] | None) -> list[str]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]  # type: ignore[list-item]
