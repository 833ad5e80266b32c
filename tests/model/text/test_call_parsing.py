"""Properties of the readers of tool calls, over generated arguments and damaged calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefetch_rag.model.text.calls import (
    GRANITE,
    HERMES,
    OTHER_SYNTAXES,
    CallReader,
    TemplateCalls,
    XmlCalls,
    as_python,
)
from prefetch_rag.model.text.chat import ToolCall

WORDS = st.lists(st.sampled_from([*'x7 \n"{}[],<>=\\東', "true", "<b>", "```"]), max_size=6).map(
    "".join
)
BOXES = st.fixed_dictionaries({"w": st.integers(-9, 9), "note": WORDS | st.none()})
BOX = {"$ref": "#/$defs/Box"}
# Each parameter has a schema and the values that obey it.
PARAMETERS = {
    "text": ({"type": "string"}, WORDS | st.sampled_from(["12", "None", '{"w": 2}'])),
    "box": (BOX, BOXES),
    "described": ({"allOf": [BOX], "description": "A box."}, BOXES),
    "optional": ({"anyOf": [BOX, {"type": "null"}]}, BOXES | st.none()),
    "boxes": ({"$ref": "#/$defs/a~1b"}, st.lists(BOXES, max_size=2)),
    "level": ({"enum": [1, "2", None]}, st.sampled_from([1, "2", None])),
    "code": ({"type": ["string", "integer"]}, st.sampled_from(["007", "1_0", "1.5", 7])),
    "flag": ({"$ref": "#/$defs/Flag"}, st.booleans()),
    "share": ({"type": "number"}, st.floats(-9, 9) | st.integers(-9, 9)),
    "anything": ({}, BOXES | st.sampled_from(["word", 3, True])),
}
SCHEMA = {
    "properties": {key: schema for key, (schema, _) in PARAMETERS.items()},
    "$defs": {
        "Box": {"properties": {"w": {"type": "integer"}, "note": {}}},
        "a/b": {"type": "array", "items": BOX},
        "Flag": {"anyOf": [{"type": "boolean"}, {"$ref": "#/$defs/Flag"}]},
    },
}
TOOLS = [{"type": "function", "function": {"name": "pack", "parameters": SCHEMA}}]
ARGUMENTS = st.fixed_dictionaries({}, optional={key: it for key, (_, it) in PARAMETERS.items()})
CALLS = st.lists(ARGUMENTS.map(lambda it: ToolCall("pack", it)), min_size=1, max_size=3)
# A checkpoint's own response template may describe such a syntax.
BROUGHT = TemplateCalls(
    {
        "open_pattern": r"<function=(?P<name>\w+)>",
        "close": "</function>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
        "transform": {"name": "{name}", "arguments": "{content}"},
    }
)


def as_xml(calls, is_closed=lambda: True):
    def parameter(key, value):
        text = json.dumps(value) if isinstance(value, dict | list) else value
        return f"<parameter={key}>\n{text}\n" + "</parameter>\n" * is_closed()

    bodies = ("".join(parameter(*it) for it in call.arguments.items()) for call in calls)
    return "\n".join(f"<function=pack>\n{body}</function>" for body in bodies)


SYNTAXES = {
    "hermes": (HERMES, HERMES.write),
    "granite": (GRANITE, GRANITE.write),
    "python": (OTHER_SYNTAXES["<|tool_call_start|>"], as_python),
    "xml": (XmlCalls(), as_xml),
    "brought": (BROUGHT, as_xml),
}


def read(syntax, text):
    return CallReader([syntax], TOOLS).read(text)


@pytest.mark.parametrize(("syntax", "write"), SYNTAXES.values(), ids=SYNTAXES)
@settings(max_examples=40)
@given(calls=CALLS, share=st.floats(0, 1))
def test_calls_are_read_back_with_their_types_and_never_in_part(syntax, write, calls, share):
    text = write(calls)
    around, found = read(syntax, f"See [1]: {text}\nDone.")
    assert (around, repr(found)) == ("See [1]: \nDone.", repr(calls))
    found = read(syntax, text[: int(share * len(text))])[1]
    assert found == calls[: len(found)]


@settings(max_examples=60)
@given(CALLS, st.randoms())
def test_a_parameter_that_is_left_open_never_swallows_the_next(calls, random):
    text = as_xml(calls, lambda: random.random() < 0.6)
    assert read(XmlCalls(), text) == ("", calls)
    assert all(each in calls for each in read(BROUGHT, text)[1])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("<parameter=text>x<parameter=flag>true</function>", {"text": "x", "flag": True}),
        ("<parameter=box>{'w': 2}</parameter></tool_call>", {"box": {"w": 2}}),
        ("<parameter=text>a </function> b</parameter></function>", {"text": "a </function> b"}),
        ("<parameter=text>a <parameter=z></parameter></function>", {"text": "a <parameter=z>"}),
        ("<parameter=share>NaN</parameter></function>", {"share": "NaN"}),
        ("<parameter=text>x</parameter> and <parameter=flag>true</parameter></function>", None),
        ("<parameter=text>x</parameter><parameter=text>y</parameter></function>", None),
        ("<parameter=text>x\n<function=other>\n<parameter=flag>true</function>", None),
    ],
)
def test_damaged_xml_is_read_as_meant_or_stays_text(body, arguments):
    text = f"<function=pack>{body}"
    expected = ("", [ToolCall("pack", arguments)]) if arguments else (text, [])
    assert read(XmlCalls(), text) == expected
