"""A JSON Schema is turned into rules in llguidance's Lark syntax.

llguidance's own `%json` writes an object's keys in the schema's order, so a model that begins with
a later key can never go back to an earlier one. Objects, and whatever may hold one, are therefore
spelled out here, and `%json` gets the values within them.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from prefetch_rag.model.text.schema import TYPES, Schema, referred_to

# Free whitespace would let a small model spend its whole budget on it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A model that has begun such an escape would otherwise be forced into another, and garble its text.
_LAYOUT["json_allow_general_unicode_escapes"] = True
# A parametric rule has 64 bits, and uses one for each key that has been written.
MAX_UNORDERED_KEYS = 64
MAX_RULES = 5000
_ANY_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'
_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "additionalProperties")
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$id", "$comment", "$defs", "definitions", "discriminator"),
}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "minProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
# Only `%json` can hold these.
_LEFT_TO_JSON = {"enum", "const", "prefixItems", "patternProperties", "maxProperties"}


class JsonGrammar:
    """These are the rules for one schema. The rule `name` matches a whole value.

    Keys may come in any order. With `keeps_order`, the required ones keep the schema's order, by
    which users make a model give its reasons before its verdict.
    """

    def __init__(self, name: str, schema: Schema, keeps_order: bool) -> None:
        self.rules: list[str] = []
        self.is_exact = True
        """This is False if the rules allow more than the schema, so that a value needs a check."""
        self._name, self._root, self._keeps_order = name, schema, keeps_order
        self._names: dict[str, str] = {}
        try:
            self.rules.append(f"{name}: {self._rule(schema)}")
            is_usable = _compiles("\n".join([f"start: {name}", *self.rules]))
        except (RecursionError, OverflowError, TypeError, AttributeError, ValueError):
            is_usable = False  # the schema is malformed, or its branches multiply
        if not is_usable:
            self.rules = [f"{name}: {self._json(schema)}"]

    def _rule(self, schema: Any) -> str:
        """Return the name of the rule for a part of the schema, and write it if it is new."""
        if isinstance(schema, Mapping):
            schema = _assertions(schema)
        if (key := json.dumps(schema)) not in self._names:
            if len(self._names) > MAX_RULES:
                raise OverflowError
            self._names[key] = name = f"{self._name}_{len(self._names)}"
            body = self._body(schema, name) if isinstance(schema, dict) else None
            self.rules.append(f"{name}: {body or self._json(schema)}")
        return self._names[key]

    def _body(self, schema: dict[str, Any], name: str) -> str | None:
        """Return the right side of a rule, or None to leave the schema to `%json`."""
        kind = schema.get("type")
        if schema.keys() & _LEFT_TO_JSON:
            return None
        if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            return self._composed(schema)
        if isinstance(kind, list):
            return " | ".join(self._rule(schema | {"type": each}) for each in kind)
        if kind == "array" and isinstance(schema.get("items"), Mapping):
            return self._array(schema)
        has_members = "properties" in schema or isinstance(schema.get("additionalProperties"), dict)
        return (
            self._object(schema, name) if has_members and kind not in TYPES - {"object"} else None
        )

    def _composed(self, schema: dict[str, Any]) -> str | None:
        keyword = next(it for it in ("$ref", "allOf", "anyOf", "oneOf") if it in schema)
        rest = {key: value for key, value in schema.items() if key != keyword}
        if keyword in ("anyOf", "oneOf"):
            choices = [[rest, branch] for branch in schema[keyword]]
        else:
            choices = [
                [rest, *(schema["allOf"] if keyword == "allOf" else [{"$ref": schema[keyword]}])]
            ]
        merged = [self._merged(parts) for parts in choices]
        if None in merged:
            return None
        self.is_exact &= keyword != "oneOf"
        return " | ".join(map(self._rule, merged))

    def _merged(self, parts: list[Any]) -> Any:
        """Return one schema for the values that obey all parts, or None if only `%json` can."""
        parts = [filled for part in parts if (filled := self._followed(part)) not in ({}, True)]
        if not all(isinstance(each, dict) for each in parts):
            return None
        if len(parts) < 2:
            return parts[0] if parts else {}
        if not any("properties" in each for each in parts):
            return None
        self.is_exact = False  # a later part's keyword replaces an earlier one's
        merged = {key: value for part in parts for key, value in part.items()}
        properties: dict[str, list[Any]] = {}
        for key, value in (item for part in parts for item in part.get("properties", {}).items()):
            properties.setdefault(key, []).append(value)
        merged["properties"] = {key: {"allOf": each} for key, each in properties.items()}
        merged["required"] = [key for part in parts for key in part.get("required", ())]
        return merged

    def _followed(self, schema: Any) -> Any:
        """Return a schema's assertions, or its target's if it is nothing but a reference."""
        if not isinstance(schema, Mapping):
            return schema
        own = _assertions(schema)
        return self._followed(referred_to(own["$ref"], self._root)) if [*own] == ["$ref"] else own

    def _array(self, schema: dict[str, Any]) -> str:
        self.is_exact &= schema.keys() <= _ARRAY_KEYWORDS
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item, later = self._rule(schema["items"]), "" if most is None else int(most) - 1
        repeats = "" if most == 1 else f'(", " {item}){{{max(least - 1, 0)},{later}}}'
        return f'"[" ({item} {repeats}){"" if least else "?"} "]"'

    def _object(self, schema: dict[str, Any], name: str) -> str | None:
        """Write rules whose parameter has a bit for each key, so that no key comes twice.

        Keys that the schema only fails to mention are forbidden: a small model would add them.
        """
        named, others = schema.get("properties", {}), schema.get("additionalProperties", False)
        required = dict.fromkeys(schema.get("required", ()))
        keys = [key for key in named | required if named.get(key) is not False]
        keys.sort(key=lambda key: key not in required)
        least = int(schema.get("minProperties", 0))
        if len(keys) > MAX_UNORDERED_KEYS or (least and (others or least > len(keys))):
            return None
        self.is_exact &= schema.keys() <= _OBJECT_KEYWORDS
        if not keys:
            return None if others is False or least else self._mapping(others)
        members = []
        for bit, key in enumerate(keys):
            condition = f"bit_clear({bit})"
            if self._keeps_order and 0 < bit < len(required):
                condition = f"and({condition}, bit_set({bit - 1}))"
            value = self._rule(named.get(key, others or True))
            members.append(f'{_key(key)} ": " {value} {name}_rest::set_bit({bit}) %if {condition}')
        if others is not False:
            self.rules.append(f"{name.upper()}_KEY: {_ANY_KEY} & ~({' | '.join(map(_key, keys))})")
            members.append(f'{name.upper()}_KEY ": " {self._rule(others)} {name}_rest::_')
        may_end = f"bit_count_ge(_, {least})"
        may_end = f"and({may_end}, is_ones([0:{len(required)}]))" if required else may_end
        may_go_on = f"%if not(is_ones([0:{len(keys)}]))" if others is False else ""
        self.rules += [
            f"{name}_member::_: " + "\n | ".join(members),
            f'{name}_rest::_: "" %if {may_end}\n | ", " {name}_member::_ {may_go_on}',
        ]
        return f'"{{" {name}_member::0x0 "}}"' + ("" if required or least else ' | "{" "}"')

    def _mapping(self, values: Any) -> str:
        member = f'{_ANY_KEY} ": " {self._rule(values)}'
        return f'"{{" ({member} (", " {member})*)? "}}"'

    def _json(self, schema: Any) -> str:
        """Return a `%json` term for as much of a schema as llguidance can hold."""
        own = _closed(schema) if isinstance(schema, Mapping) else {}
        if '"$ref"' in json.dumps(own):
            root = json.dumps(own | {"$defs": {"root": _closed(self._root)}})
            own = json.loads(root.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        if schema is not False and _compiles(f"start: {(term := _json_term(own))}"):
            return term
        self.is_exact = False
        unpatterned = {key: value for key, value in own.items() if key != "pattern"}
        plainer = [own, unpatterned, {"type": own.get("type")}, {}]
        terms = (_json_term(each, lenient=True, coerce_one_of=True) for each in plainer)
        return next(each for each in terms if _compiles(f"start: {each}"))


def _assertions(schema: Schema) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def _key(key: str) -> str:
    return json.dumps(json.dumps(key, ensure_ascii=False))


def _json_term(schema: dict[str, Any], **options: bool) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | options})}"


@lru_cache(maxsize=256)
def _compiles(lark: str) -> bool:
    from llguidance import LLMatcher  # most answers have no grammar

    return not LLMatcher.validate_grammar_with_warnings(lark)[0]


def _closed(schema: Any) -> Any:
    """Forbid the keys that a schema only fails to mention, which a small model would add."""
    if isinstance(schema, list):
        return [_closed(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    closed = dict(schema)
    has_branches = "properties" in schema and schema.keys() & {"anyOf", "oneOf", "$ref"}
    if "allOf" in schema or has_branches:  # each part names only some of the keys
        return closed
    for key in schema.keys() & _SCHEMAS:
        closed[key] = _closed(schema[key])
    for key in schema.keys() & _SCHEMAS_BY_NAME:
        if isinstance(schema[key], Mapping):
            closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    named, required = closed.get("properties", ()), closed.get("required", [])
    is_object = isinstance(named, Mapping) and isinstance(required, list)
    if is_object and all(key in list(named) for key in required):
        closed.setdefault("additionalProperties", False)
    return closed
