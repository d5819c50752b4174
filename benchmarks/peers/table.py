"""The Markdown table, from what the engines saved."""

import statistics
from typing import NamedTuple

from peers.loads import is_settled

TITLES = {"vllm": "vLLM", "sglang": "SGLang", "treedraft": "treedraft"}
_NOTES = {
    "~": "Its samples did not come within 1% of each other.",
    "†": "One of the row's peers, or one of their settings, was not measured.",
}


class Row(NamedTuple):
    title: str
    load: str
    engines: list[str]  # a library's first has its usual settings for the row, and others add a word to that name
    is_rate: bool = False


def of_library(names, library):
    return [name for name in names if name.partition("-")[0] == library]


def number(value):
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 100 else 2}f}"


def markdown(rows, records):
    """`records` are by engine. A cell begins with the library's best figure."""
    heads = [
        " ".join([title, *sorted({records[name]["version"] for name in of_library(records, library)})])
        for library, title in TITLES.items()
    ]
    lines = [["", *heads, "Our speed over the faster peer's"], *(_cells(row, records) for row in rows)]
    if agreement := _agreement(records):
        lines.append(agreement)
    text = [f"| {' | '.join(line)} |" for line in lines]
    text.insert(1, "|---" * len(lines[0]) + "|")
    notes = [f"\n{mark} {note}" for mark, note in _NOTES.items() if any(mark in line for line in text)]
    return "\n".join(text + notes)


def _cells(row, records):
    samples = {name: each for name in row.engines if (each := records.get(name, {}).get("samples", {}).get(row.load))}
    values = {name: statistics.median(each) for name, each in samples.items()}
    ranked = sorted(values, key=values.get, reverse=row.is_rate)

    def figure(name, usual):
        mark = "~" * (len(samples[name]) > 1 and not is_settled(samples[name]))
        return mark + number(values[name]) + (f" with {name.rpartition('-')[2]}" if name != usual else "")

    cells = [row.title]
    for library in TITLES:
        names = of_library(row.engines, library)
        figures = "; ".join(figure(name, names[0]) for name in ranked if name in names)
        cells.append(figures or ("not measured" if names else "none"))
    [ours] = of_library(row.engines, "treedraft")
    peers = [name for name in ranked if name != ours]
    if ours not in values or not peers:
        return [*cells, ""]
    ratio = (values[ours] / values[peers[0]]) ** (1 if row.is_rate else -1)
    return [*cells, (f"**{ratio:.2f}**" if ratio < 0.995 else f"{ratio:.2f}") + "†" * (len(values) < len(row.engines))]


def _agreement(records):
    """Other weights would give none. Rounding alone changes a few, since random weights make near ties common."""
    tokens = {name: record["first_tokens"] for name, record in records.items() if "first_tokens" in record}
    if not (ours := of_library(tokens, "treedraft")):
        return None
    expected = tokens[ours[0]]
    equal = {name: sum(a == b for a, b in zip(each, expected, strict=True)) for name, each in tokens.items()}
    cells = [str(min((equal[name] for name in of_library(equal, library)), default="")) for library in TITLES]
    return [f"Greedy first tokens that equal ours, of {len(expected)}, at the least", *cells, ""]
