"""The tool formats that can be parsed and enforced."""

from treedraft.text.tool_formats.base import ToolFormat
from treedraft.text.tool_formats.hermes import Hermes
from treedraft.text.tool_formats.llama3 import Llama3
from treedraft.text.tool_formats.qwen_xml import QwenXml

DEFAULT_FORMAT: ToolFormat = Hermes()  # for a template that has none: under a grammar, any model can write it
FORMATS: dict[str, ToolFormat] = {each.name: each for each in (DEFAULT_FORMAT, Llama3(), QwenXml())}
NO_KNOWN_CALLS = f"neither {' nor '.join(each.title for each in FORMATS.values())} tool calls"


def format_of(template: str) -> ToolFormat | None:
    return next((each for each in FORMATS.values() if each.fits(template)), None)
