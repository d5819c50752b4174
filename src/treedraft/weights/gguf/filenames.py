"""Picking one model's files from a folder or a repository, which often holds it in many types."""

import re
from collections.abc import Collection

from treedraft.errors import TreedraftError

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_COMPANION = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$")  # published beside a model
_SHOWN = 30


def parts_of(filename: str) -> list[str]:
    """All the parts of a split model, from any of them."""
    if not (match := _PART.search(filename)) or not int(match[1]):
        return [filename]
    return [f"{filename[: match.start()]}-{part + 1:05}-of-{match[1]}.gguf" for part in range(int(match[1]))]


def choose(filenames: Collection[str], tag: str | None, name: str) -> list[str]:
    """`tag` is a file's name, or a word in it such as Q4_K_M. Without one, `name` must hold only one model."""
    if tag and tag in filenames and tag.endswith(".gguf"):
        return parts_of(tag)
    # Of a model that is there both whole and split, the whole comes last and is kept.
    found = sorted((each for each in filenames if each.endswith(".gguf")), key=len, reverse=True)
    models = {_PART.sub(".gguf", each): parts_of(each) for each in found if not _COMPANION.search(each.lower())}
    if not models:
        remedy = f"Leave out :{tag}, or check the name." if tag else "Download the language model's own file."
        raise TreedraftError(f"{name} has no GGUF model. {remedy}")
    word = re.compile(rf"(^|[-._/])(?P<variant>UD-)?{re.escape(tag or 'gguf')}([-./]|$)", re.IGNORECASE)
    matches = {model: match for model in models if (match := word.search(model))}
    chosen = [model for model, match in matches.items() if not match["variant"]] or list(matches)
    if len(chosen) == 1:
        return models[chosen[0]]
    choices = sorted(models[model][0] for model in chosen or models)
    listed = ", ".join(choices[:_SHOWN]) + (f" and {len(choices) - _SHOWN} more" if len(choices) > _SHOWN else "")
    problem = f"has {'several GGUF models' if chosen else 'no GGUF model'}{f' for {tag!r}' if tag else ''}"
    raise TreedraftError(f"{name} {problem}. After a colon, give the type or the name of one of these: {listed}.")
