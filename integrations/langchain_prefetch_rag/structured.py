"""`with_structured_output` gets its schemas and its parsers from here."""

from operator import itemgetter
from typing import Any

from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.runnables import Runnable, RunnableMap, RunnablePassthrough
from langchain_core.utils.function_calling import convert_to_json_schema
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel

METHODS = ("json_schema", "function_calling", "json_mode")


def json_schema_of(schema: Any) -> dict[str, Any]:
    """Return the JSON Schema of a Pydantic model, a `TypedDict`, a function or a tool's dict."""
    if isinstance(schema, type) and is_basemodel_subclass(schema):
        # LangChain's conversion cannot write a model that contains itself.
        model: Any = schema
        return dict(model.model_json_schema() if issubclass(schema, BaseModel) else model.schema())
    if isinstance(schema, dict):
        function = schema.get("function", schema)
        is_wrapped = "name" in function and "properties" not in function
        return dict(function.get("parameters", function.get("schema")) if is_wrapped else schema)
    return convert_to_json_schema(schema)


def parsed(llm: Runnable[Any, Any], schema: Any, include_raw: bool) -> Runnable[Any, Any]:
    """Put a parser behind an LLM. With `include_raw`, a parsing error is returned, not raised."""
    is_model = isinstance(schema, type) and is_basemodel_subclass(schema)
    parser = PydanticOutputParser(pydantic_object=schema) if is_model else JsonOutputParser()
    if not include_raw:
        return llm | parser
    good = RunnablePassthrough.assign(
        parsed=itemgetter("raw") | parser, parsing_error=lambda _: None
    )
    bad = RunnablePassthrough.assign(parsed=lambda _: None)
    return RunnableMap(raw=llm) | good.with_fallbacks([bad], exception_key="parsing_error")
