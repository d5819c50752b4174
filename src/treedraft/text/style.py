"""How a model writes tool calls and reasoning, as told by its chat template."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

ToolStyle = Literal["hermes", "llama3"]
ReasoningMode = Literal["none", "optional", "open"]
Template = str | Mapping[str, str] | None  # some tokenizers have several, by name

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"


class Style(NamedTuple):
    tools: ToolStyle | None
    reasoning: bool


def detect_style(chat_template: Template) -> Style:
    source = template_source(chat_template)
    tools: ToolStyle | None = None
    if CALL in source:
        if "<function=" not in source and "<arg_key>" not in source:  # Qwen3-Coder and GLM put XML between the tags
            tools = "hermes"
    elif PYTHON_TAG in source or ("ipython" in source and '"parameters"' in source):  # Llama 3.2 has no tag
        tools = "llama3"
    return Style(tools, THINK in source or END_THINK in source)


def opens_reasoning(prompt_end: str) -> bool:
    """Whether the reply to a prompt with this last text starts inside `<think>`."""
    return prompt_end.rstrip().endswith(THINK)


def template_source(chat_template: Template) -> str:
    return "\n".join(chat_template.values()) if isinstance(chat_template, Mapping) else chat_template or ""
