"""`with_structured_output` and `tool_choice`."""

import json
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.runnables import Runnable, RunnableMap, RunnablePassthrough
from langchain_core.utils.function_calling import convert_to_json_schema
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel

from prefetch_rag import PrefetchRagError
from prefetch_rag.model.text.chat import Message

ANY_OBJECT = {"type": "object"}
METHODS = ("json_schema", "function_calling", "json_mode")


def json_schema_of(schema: Any) -> dict[str, Any]:
    if isinstance(schema, type) and is_basemodel_subclass(schema):
        # LangChain's conversion cannot write a model that contains itself.
        model: Any = schema
        return dict(model.model_json_schema() if issubclass(schema, BaseModel) else model.schema())
    if isinstance(schema, dict):
        function = schema.get("function", schema)
        is_wrapped = "name" in function and "properties" not in function
        return dict(function.get("parameters", function.get("schema")) if is_wrapped else schema)
    return convert_to_json_schema(schema)


def schema_in(response_format: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's form of that argument, or `ChatHuggingFace`'s."""
    if response_format.get("type") not in ("json_object", "json_schema"):
        raise PrefetchRagError('the type of response_format must be "json_object" or "json_schema"')
    schema: Mapping[str, Any] = response_format.get("json_schema", response_format).get("schema")
    return schema or ANY_OBJECT


def asking_for(schema: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    """The grammar forces the keys, but only the prompt can say what they mean."""
    users = [at for at, each in enumerate(messages) if each.role == "user"]
    if not users or schema == ANY_OBJECT:
        return messages
    at, shape = users[-1], json.dumps(schema, ensure_ascii=False)
    asked = f"{messages[at].content}\n\nAnswer with JSON that follows this schema: {shape}"
    return [*messages[:at], messages[at]._replace(content=asked), *messages[at + 1 :]]


def parsed(llm: Runnable[Any, Any], schema: Any, include_raw: bool) -> Runnable[Any, Any]:
    is_model = isinstance(schema, type) and is_basemodel_subclass(schema)
    parser = PydanticOutputParser(pydantic_object=schema) if is_model else JsonOutputParser()
    if not include_raw:
        return llm | parser
    good = RunnablePassthrough.assign(
        parsed=itemgetter("raw") | parser, parsing_error=lambda _: None
    )
    bad = RunnablePassthrough.assign(parsed=lambda _: None)
    return RunnableMap(raw=llm) | good.with_fallbacks([bad], exception_key="parsing_error")


def forced_tools(tools: Sequence[Mapping[str, Any]], choice: Any) -> list[Mapping[str, Any]]:
    """The tools of which the model must call one; none where it is free."""
    if choice in (None, False, "auto", "none"):
        return []
    if choice in (True, "any", "required") and tools:
        return list(tools)
    name = choice.get("function", choice).get("name") if isinstance(choice, Mapping) else choice
    if not (named := [tool for tool in tools if tool["function"]["name"] == name]):
        raise PrefetchRagError(f"tool_choice={choice!r} names none of the tools")
    return named
