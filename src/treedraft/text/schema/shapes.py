"""What a schema asks of one value, once its $refs and allOfs have been followed."""

import itertools
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from treedraft.text.schema.keywords import TYPES, keywords_of
from treedraft.text.schema.lark import Lark, Unenforceable

_MAX_OVERLAP_DEPTH = 8  # choices and properties through which a difference is sought
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


class Shape:
    """A value must meet all of `parts`, and a choice from each of `unions`. Equal shapes are one object."""

    def __init__(self, parts: list[dict[str, Any]], unions: list["Union"], is_circular: bool) -> None:
        self.parts, self.unions, self.is_circular = parts, unions, is_circular

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def is_free(self) -> bool:
        return not (self.parts or self.unions or self.is_circular)

    def limits(self, what: str) -> tuple[int, int | None]:
        return max(self.all(f"min{what}"), default=0), min(self.all(f"max{what}"), default=None)

    @cached_property
    def values(self) -> dict[str, Any] | None:
        """Those of enum and const, by a key that is equal for equal values. None if there is no such list."""
        lists = [
            {_key(each): each for each in values} for values in self.all("enum") + [[c] for c in self.all("const")]
        ]
        return {key: each for key, each in lists[0].items() if all(key in one for one in lists)} if lists else None

    @cached_property
    def types(self) -> set[str]:
        """With "integer" wherever there is "number"."""
        types = set(TYPES) if self.values is None else set(map(type_of, self.values.values()))
        for named in self.all("type"):
            named = {named} if isinstance(named, str) else set(named)
            types &= named | {"integer"} if "number" in named else named
        return types

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(itertools.chain(*self.all("required")))

    @cached_property
    def names(self) -> list[str]:
        """Of the properties, in the schema's order."""
        return list(dict.fromkeys(itertools.chain(*self.all("properties"), self.required)))


class Union:
    def __init__(self, choices: list[Any], is_exclusive: bool, discriminator: Any) -> None:
        self.choices, self.is_exclusive = choices, is_exclusive
        self.tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None


class Document:
    """A whole schema. Unless it `is_strict`, what cannot be enforced is left out, and so only allows more."""

    def __init__(self, root: dict[str, Any], lark: Lark, is_strict: bool) -> None:
        self.root, self.is_strict, self._lark = root, is_strict, lark
        self._pieces: dict[int, tuple[Any, dict[str, Any], list[Any]]] = {}  # holds each schema, to keep its id
        self._shapes: dict[tuple[int, ...], Shape] = {}
        self._properties: dict[tuple[Shape, str], Shape] = {}

    def complain(self, reason: str) -> None:
        if self.is_strict:
            raise Unenforceable(reason)

    def shape(self, schemas: Iterable[Any], parts: Iterable[dict[str, Any]] = ()) -> Shape:
        """Of a value that meets `schemas`, which may hold unions too, and the `parts` of another shape."""
        found: dict[int, Any] = {id(part): part for part in parts}
        is_open: dict[int, bool] = {}  # whether a schema is among those that brought in the present one
        pending, is_circular = [(each, False) for each in reversed(list(schemas))], False
        while pending:
            self._lark.spend(3)
            schema, is_done = pending.pop()
            if isinstance(schema, Union):
                found[id(schema)] = schema
            elif is_done or id(schema) in is_open:
                is_circular |= not is_done and is_open[id(schema)]
                is_open[id(schema)] &= not is_done
            else:
                own, inner = self._read(schema)
                is_open[id(schema)] = True
                pending += [(schema, True), *((each, False) for each in reversed(inner))]
                if own:
                    found[id(own)] = own
        self._lark.spend(5 + len(found))
        if (key := (is_circular, *found)) not in self._shapes:
            own_parts = [each for each in found.values() if isinstance(each, dict)]
            self._lark.spend(
                sum(3 * len(v) if isinstance(v, list | dict) else 3 for p in own_parts for v in p.values())
            )
            unions = [each for each in found.values() if isinstance(each, Union)]
            self._shapes[key] = Shape(own_parts, unions, is_circular)
        return self._shapes[key]

    def choices(self, shape: Shape, *more: Any) -> list[Shape]:
        """The shape with each choice of its first union."""
        return [self.shape([each, *shape.unions[1:], *more], shape.parts) for each in shape.unions[0].choices]

    def branches(self, shape: Shape) -> list[Shape]:
        """Its choices, each of which is enough to meet the first union."""
        return self._exclusive_choices(shape) if shape.unions[0].is_exclusive else self.choices(shape)

    def leaves(self, shape: Shape) -> Iterator[Shape]:
        """Its branches, and theirs, down to those that have no unions."""
        pending, seen = [shape], set()
        while pending:
            if (shape := pending.pop()) in seen or (shape.is_circular and self.is_strict):
                continue
            seen.add(shape)
            if shape.unions:
                pending += reversed(self.branches(shape))
            else:
                yield shape

    def _exclusive_choices(self, shape: Shape) -> list[Shape]:
        """For oneOf, no value may meet two. Objects that differ in a tag do not, once the tag is required."""
        choices, named = self.choices(shape), shape.unions[0].tag
        names = next((each.names for each in choices if each.names), [])
        for tag in [named] if isinstance(named, str) else [None, *names]:
            tagged = choices if tag is None else self.choices(shape, {"required": [tag]})
            if not any(self._may_overlap(*pair, 0) for pair in itertools.combinations(tagged, 2)):
                return tagged
        self.complain("a value might meet two choices of a oneOf. Write anyOf, or tell them apart by a const property.")
        return choices

    def _may_overlap(self, first: Shape, second: Shape, depth: int) -> bool:
        self._lark.spend(3)
        if not (shared := first.types & second.types):
            return False
        if first.values is not None and second.values is not None:
            self._lark.spend(len(second.values) // 16)
            return not first.values.keys().isdisjoint(second.values)
        if depth == _MAX_OVERLAP_DEPTH:
            return True
        for one, other in (first, second), (second, first):
            if one.unions:
                return any(self._may_overlap(each, other, depth + 1) for each in self.choices(one))
        return shared != {"object"} or all(
            self._may_overlap(self._property(first, name), self._property(second, name), depth + 1)
            for name in itertools.chain(first.required, second.required)
        )

    def _property(self, shape: Shape, name: str) -> Shape:
        """May allow too much, since it does not look at patterns."""
        if (shape, name) not in self._properties:
            parts = [
                part for part in shape.parts if name in part.get("properties", ()) or "patternProperties" not in part
            ]
            self._properties[shape, name] = self.shape(property_schemas(parts, name, ()))
        return self._properties[shape, name]

    def _read(self, schema: Any) -> tuple[dict[str, Any], list[Any]]:
        """A schema's own keywords, and the schemas and unions that it brings in."""
        if id(schema) not in self._pieces:
            if not isinstance(schema, dict | bool):
                self.complain(f"a schema must be an object, true or false, not {repr(schema)[:60]}.")
            own = keywords_of(schema, self.complain) if isinstance(schema, dict) else {}
            self._lark.spend(10 + 3 * len(own))
            inner: list[Any] = []
            for keyword in list(own):
                if keyword == "$ref":
                    inner.append(self._target(schema, own.pop(keyword)))
                elif keyword == "allOf":
                    inner += own.pop(keyword)
                elif keyword in ("anyOf", "oneOf"):
                    inner.append(Union(own.pop(keyword), keyword == "oneOf", schema.get("discriminator")))
                elif keyword == "properties" and inner:  # those that were brought in first come first
                    inner.append({each: own.pop(each) for each in _OF_PROPERTIES if each in own})
            self._pieces[id(schema)] = schema, {"enum": []} if schema is False else own, inner
        return self._pieces[id(schema)][1:]

    def _target(self, schema: dict[str, Any], reference: str) -> Any:
        bases, anchors = self._places
        target = bases[id(schema)]
        try:
            if not reference.startswith("#"):
                raise LookupError
            anchor, *steps = unquote(reference[1:]).split("/")
            target = anchors[id(target), anchor] if anchor else target
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            self.complain(f'a $ref must be a place in the same schema, such as "#/$defs/item", not {reference[:80]!r}.')
            return True
        return target

    @cached_property
    def _places(self) -> tuple[dict[int, Any], dict[tuple[int, str], Any]]:
        """What "#" means in each object, which an $id changes, and the objects that have names."""
        bases, anchors = {}, {}
        pending: list[tuple[Any, Any]] = [(self.root, self.root)]
        while pending:
            self._lark.spend(1)
            value, base = pending.pop()
            if isinstance(value, dict):
                name = value.get("$id")
                bases[id(value)] = base = value if isinstance(name, str) and name[:1] not in "#" else base
                if isinstance(name := value.get("$anchor", name), str):
                    anchors[id(base), name.removeprefix("#")] = value
            members = value.values() if isinstance(value, dict) else value
            pending += [(each, base) for each in members if isinstance(each, dict | list)]
        return bases, anchors


_OF_PROPERTIES = "properties", "patternProperties", "additionalProperties"


def property_schemas(parts: list[dict[str, Any]], name: str | None, patterns: Iterable[str]) -> Iterator[Any]:
    """Those for the value of a property whose name matches just these `patterns`. None is a name that is not listed."""
    for part in parts:
        own = [part["properties"][name]] if name in part.get("properties", ()) else []
        own += [part["patternProperties"][each] for each in patterns if each in part.get("patternProperties", ())]
        yield from own or [part.get("additionalProperties", True)]


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_OF.get(type(value), "object")


def _key(value: Any) -> str:
    """As JSON Schema has it, 1 equals 1.0 and differs from true."""
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{name!r}:{_key(each)}" for name, each in value.items())) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_key, value))}]"
    return json.dumps(int(value) if type_of(value) == "integer" else value)
