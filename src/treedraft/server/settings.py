"""The settings of the server, as opposed to those of the engine. The command line derives its flags from this class."""

from dataclasses import dataclass

from treedraft import checks
from treedraft.options import described


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = described("127.0.0.1", "The address to listen on; 0.0.0.0 for every interface.")
    port: int = described(8000, "The port to listen on; 0 for any free one.")
    served_model_name: str | None = described(None, "The model's name in the API. Default: as given.")
    api_key: str | None = described(
        None, "Required of clients, except for /health. Default: $TREEDRAFT_API_KEY.", is_secret=True
    )
    chat_template: str | None = described(None, "A Jinja file, or a template itself, to replace the model's.")
    tool_call_parser: str = described("auto", "How the model writes tool calls: auto, hermes, llama3 or none.")
    reasoning_parser: str = described("auto", "How the model sets its reasoning apart: auto, think or none.")
    max_body_bytes: int = described(16 * 2**20, "Largest request body.")
    max_queue: int = described(4096, "Most samples running or waiting; requests beyond it get a 429.")
    drain_seconds: float = described(30.0, "How long replies under way may go on after SIGTERM.")
    stall_seconds: int = described(120, "How long a client may read nothing of its reply before it is dropped (Linux).")

    def __post_init__(self) -> None:
        for name in ("host", "served_model_name", "api_key", "chat_template"):
            value = getattr(self, name)
            if not (isinstance(value, str) and value) and (value is not None or name == "host"):
                checks.refuse(name, value, "a non-empty string")
        checks.integer("port", self.port, 0, 65535)
        checks.choice("tool_call_parser", self.tool_call_parser, ("auto", "hermes", "llama3", "none"))
        checks.choice("reasoning_parser", self.reasoning_parser, ("auto", "think", "none"))
        checks.integer("max_body_bytes", self.max_body_bytes, 1)
        checks.integer("max_queue", self.max_queue, 1)
        checks.number("drain_seconds", self.drain_seconds, 0, 86400)
        checks.integer("stall_seconds", self.stall_seconds, 1, 86400)
