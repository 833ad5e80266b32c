"""These functions follow a JSON Schema's references, read its types, and check values by it."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import regex

from prefetch_rag.errors import PrefetchRagError, describe

Schema = Mapping[str, Any]

# A schema's regular expression runs on the model's thread, and may come from a server's client.
PATTERN_TIMEOUT_S = 0.2
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    dict: "object",
    list: "array",
    type(None): "null",
}
TYPES = frozenset(_TYPE_NAMES.values())
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def referred_to(reference: Any, root: Schema) -> Any:
    """Return the part of `root` that a `$ref` names, or None. Other documents are never read."""
    if not (isinstance(reference, str) and re.match("#(/|$)", reference)):
        return None
    part: Any = root
    try:
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            part = part[int(key) if isinstance(part, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return part


def with_types(arguments: Mapping[str, Any], schema: Schema, is_quoted: bool) -> dict[str, Any]:
    """Give each argument that was written as text the type that its schema asks for.

    `is_quoted` says that the syntax tells strings from other values, so that a string is changed
    only where the schema allows none.
    """
    objects = list(_parts(schema, schema))

    def typed(key: str, text: str) -> Any:
        own = [it["properties"][key] for it in objects if key in (it.get("properties") or ())]
        own = own or [it.get("additionalProperties") for it in objects]
        parts = list(_parts({"anyOf": own}, schema))
        types = {name for part in parts for name in _types_named(part)} or TYPES
        is_listed = any(text in _listed(part) for part in parts)
        return text if is_listed or (is_quoted and "string" in types) else _read_as(text, types)

    return {key: typed(key, it) if isinstance(it, str) else it for key, it in arguments.items()}


def parameter_names(schema: Schema) -> set[str]:
    """Return the keys that a tool's schema names, in any of its branches."""
    return {key for part in _parts(schema, schema) for key in part.get("properties") or ()}


def require_valid(schema: Schema) -> None:
    """Raise an error that names the cause if this is not a JSON Schema."""
    from jsonschema import SchemaError

    try:
        _validator_class(schema).check_schema(schema, format_checker=None)
    except SchemaError as error:
        raise PrefetchRagError(f"the schema is not valid: {error.message}") from error


def violation(value: Any, schema: Schema) -> str | None:
    """Say how a value breaks a schema, or return None. Raise if the schema cannot be applied."""
    from jsonschema.exceptions import best_match
    from referencing import Registry

    try:
        # Without a registry of its own, jsonschema would download whatever a `$ref` names.
        validator = _validator_class(schema)(schema, registry=Registry())
        error = best_match(validator.iter_errors(value))
    except Exception as problem:  # a malformed schema can raise an error of any type
        raise PrefetchRagError(f"the schema cannot be checked: {describe(problem)}") from problem
    return f"at {error.json_path}, {error.message}" if error else None


def _validator_class(schema: Schema) -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def pattern(_: Any, wanted: str, value: Any, __: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not regex.search(wanted, value, timeout=PATTERN_TIMEOUT_S):
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    draft = validators.validator_for(schema, Draft202012Validator)
    return validators.extend(draft, {"pattern": pattern})


def _parts(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yield a schema and, once each, all that it is composed of or refers to."""
    parts, seen = [schema], set[int]()
    for part in parts:
        if isinstance(part, Mapping) and id(part) not in seen:
            seen.add(id(part))
            yield part
            parts.append(referred_to(part.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                parts += part[keyword] if isinstance(part.get(keyword), list) else ()


def _listed(schema: Schema) -> list[Any]:
    values = schema["enum"] if isinstance(schema.get("enum"), list) else []
    return [*values, schema["const"]] if "const" in schema else values


def _types_named(schema: Schema) -> list[str]:
    declared = schema.get("type")
    names = list(declared) if isinstance(declared, list) else [declared]
    names += [_TYPE_NAMES.get(type(each)) for each in _listed(schema)]
    implied = {"properties": "object", "items": "array", "nullable": "null"}
    names += [name for keyword, name in implied.items() if schema.get(keyword)]
    return [name for name in names if isinstance(name, str) and name in TYPES]


def _read_as(text: str, types: Set[str]) -> Any:
    """Return the first reading of a text that has one of these types, or else the text."""
    for value in _readings(text.strip(), is_lenient="string" not in types):
        kind = _TYPE_NAMES.get(type(value))
        if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
            return value
        if kind == "number" and "integer" in types and value.is_integer():
            return int(value)
        if kind == "integer" and value in (0, 1) and "boolean" in types and "string" not in types:
            return bool(value)
    return text


def _readings(text: str, is_lenient: bool) -> Iterator[Any]:
    """Yield a text's values as JSON and as Python, in which templates write `True` and `None`."""
    readers: list[Callable[[str], Any]] = [json.loads]
    if is_lenient:
        readers += [lambda it: _CONSTANTS[it.lower()], int, ast.literal_eval]
    elif text in ("True", "False", "None") or text.startswith(("{", "[")):
        readers += [ast.literal_eval]
    for read in readers:
        with suppress(ValueError, TypeError, SyntaxError, KeyError, RecursionError, MemoryError):
            # This turns tuples into lists, and refuses what JSON cannot hold.
            yield json.loads(json.dumps(read(text), allow_nan=False))
