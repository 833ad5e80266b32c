"""The grammar of a schema, against the jsonschema library."""

import json
import random
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from prefetch_rag import PrefetchRagError
from prefetch_rag.model.text.json_grammar import JsonGrammar
from prefetch_rag.model.text.schema import violation

BYTES = LLTokenizer("byte")
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SPAN = {"type": "object", "properties": {"start": DIGIT, "end": DIGIT, "終": DIGIT}}
BOTH = {"start": 1, "end": 2, "終": 3}


class Span(BaseModel):
    kind: Literal["span"]
    start: date | None = None
    end: date | None = None
    parts: list["Span"] = Field([], max_length=2)


class Point(BaseModel):
    kind: Literal["point"]
    at: int = Field(ge=0, le=9)


class Plan(BaseModel):
    when: Annotated[Span | Point, Field(discriminator="kind")]
    tags: set[Literal["a", "b"]] = set()
    file: Path | None = Field(None, json_schema_extra={"maxLength": 3})
    price: Decimal | None = None


DATES = {"kind": "span", "start": "2020-01-02", "end": "2021-03-04"}
# Each schema stands with a value that obeys it, and with whether the grammar holds all of it.
CASES = {
    "optional": (SPAN, BOTH, True),
    "required": (SPAN | {"required": ["end", "終"], "minProperties": 3}, BOTH, True),
    "in a list": ({"type": "array", "items": SPAN, "minItems": 2, "maxItems": 3}, [BOTH] * 3, True),
    "in a dict": ({"type": "object", "additionalProperties": SPAN}, {"a": BOTH, "b": {}}, True),
    "open": (SPAN | {"additionalProperties": {"const": True}}, BOTH | {"other": True}, True),
    "nullable": (SPAN | {"type": ["object", "null"]}, BOTH, True),
    "either key": (SPAN | {"anyOf": [{"required": ["start"]}, {"required": ["end"]}]}, BOTH, False),
    "in parts": ({"allOf": [SPAN, {"properties": {"a": DIGIT}}]}, BOTH | {"a": 1}, False),
    "recursive": (Span.model_json_schema(), DATES | {"parts": [DATES, {"kind": "span"}]}, True),
    "tuple": ({"prefixItems": [{"$ref": "#/$defs/d"}], "$defs": {"d": DIGIT}}, [1], True),
    "beyond llguidance": (
        Plan.model_json_schema(),
        {"when": DATES, "tags": ["a"], "file": "a/b", "price": "1.5"},
        False,
    ),
}


def matcher_of(schema, keeps_order=False):
    grammar = JsonGrammar("value", schema, keeps_order)
    matcher = LLMatcher(BYTES, "\n".join(["start: value", *grammar.rules]), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, grammar.is_exact


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def shuffled(value, chance):
    if isinstance(value, dict):
        return {key: shuffled(value[key], chance) for key in chance.sample([*value], len(value))}
    return [shuffled(each, chance) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize(("schema", "value", "is_exact"), CASES.values(), ids=CASES)
@settings(max_examples=10)
@given(chance=st.randoms())
def test_keys_may_come_in_any_order(schema, value, is_exact, chance):
    matcher, claims_exact = matcher_of(schema)
    assert accepts(matcher, json.dumps(shuffled(value, chance), ensure_ascii=False))
    assert (claims_exact, violation(value, schema)) == (is_exact, None)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[2]])
def test_whatever_an_exact_grammar_allows_obeys_the_schema(name):
    schema, chance = CASES[name][0], random.Random(0)
    first = matcher_of(schema)[0]
    for _ in range(30):
        matcher, text = first.deep_copy(), bytearray()
        while not matcher.is_accepting():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256])
            closing = [each for each in allowed if each in b'"]}']
            text.append(chance.choice(closing if closing and chance.random() < 0.4 else allowed))
            assert matcher.consume_token(text[-1])
        jsonschema.validate(json.loads(text), schema)


def test_a_string_may_be_written_with_escapes():
    matcher = matcher_of({"properties": {"city": {"type": "string"}}})[0]
    assert accepts(matcher, json.dumps({"city": "東京 \U0001f600"}))


def test_no_key_comes_twice_and_an_answers_required_keys_keep_their_order():
    matcher = matcher_of(SPAN | {"required": ["end", "start"]}, keeps_order=True)[0]
    assert accepts(matcher, '{"終": 3, "start": 1, "end": 2}')
    assert not accepts(matcher, '{"end": 2, "start": 1}')
    assert not accepts(matcher, '{"start": 1, "end": 2, "end": 2}')


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"$ref": "#/$defs/missing"},
        {"type": "dict", "properties": {"a": {"type": "str"}}, "required": True},
        {"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}, "b": 7}},
        {"properties": [], "anyOf": 3},
        {"type": "array", "items": {}, "minItems": 3, "maxItems": "many"},
        {"properties": dict.fromkeys(map(str, range(200)), DIGIT)},
    ],
)
def test_any_schema_gets_a_grammar(schema):
    assert any(matcher_of(schema)[0].compute_logit_bias())


def test_a_check_reads_no_other_document_and_ends(tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "string"}')
    with pytest.raises(PrefetchRagError, match="Unresolvable"):
        violation("a", {"$ref": other.as_uri()})
    with pytest.raises(PrefetchRagError, match="timed out"):
        violation("a" * 60 + "!", {"pattern": "^(?=(a|aa)+$)"})
