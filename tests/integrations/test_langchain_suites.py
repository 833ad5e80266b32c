"""LangChain's own conformance suites."""

from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests.integration_tests import ChatModelIntegrationTests, RetrieversIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests
from transformers import AutoTokenizer

from langchain_prefetch_rag import AsyncPrefetchRetriever, PredictivePrefetchLLM
from tests.helpers import SMALL_MODEL
from tests.templates import HERMES
from tests.tiny import ROWS, tiny_model, tiny_tokenizer

# Keys, timeouts and retries mean nothing to a local model, so it refuses them.
STANDARD = {"temperature": 0, "max_tokens": 100, "stop": []}
# The tests with one of these in their names need a whole call or object. The others need a start.
NEED_WHOLE_ANSWERS = ("calling", "tool_choice", "as_tools", "structured", "json_mode")


@cache
def tiny():
    return {"model": tiny_model(), "tokenizer": tiny_tokenizer(HERMES), "dtype": "float32"}


@cache
def small():
    """The model's own template has no tools."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL, chat_template=HERMES)
    # A folder, because the suite forbids some of its tests the network.
    folder = Path(hf_hub_download(SMALL_MODEL, "model.safetensors")).parent
    return {"model": folder, "tokenizer": tokenizer, "build_misses": False}


@cache
def small_llm(**settings):
    return PredictivePrefetchLLM(**STANDARD | small() | settings)


class TestChatModelUnits(ChatModelUnitTests):
    chat_model_class = PredictivePrefetchLLM
    standard_chat_model_params = STANDARD
    chat_model_params = property(lambda _: tiny())


@pytest.mark.usefixtures("real_llm")  # which keeps the weights loaded
class TestChatModel(ChatModelIntegrationTests):
    chat_model_class = PredictivePrefetchLLM
    standard_chat_model_params = STANDARD
    chat_model_params = property(lambda _: small())
    supports_json_mode = True
    supports_model_override = False

    @pytest.fixture
    def model(self, request):
        is_whole = any(each in request.node.name for each in NEED_WHOLE_ANSWERS)
        return small_llm(max_tokens=100 if is_whole else 8, **getattr(request, "param", None) or {})

    @pytest.mark.xfail(reason="the 135M model was never taught to call a tool unasked", run=False)
    def test_agent_loop(self):
        """A free call is tested with scripted answers in test_structured."""

    @pytest.mark.xfail(reason="the 135M model cannot write Chinese", run=False)
    def test_unicode_tool_call_integration(self):
        """Any text in a call is tested in test_structured."""


class TestRetriever(RetrieversIntegrationTests):
    retriever_constructor = AsyncPrefetchRetriever
    retriever_query_example = "What was the revenue?"

    @property
    def retriever_constructor_params(self):
        documents = [Document(row["text"]) for row in ROWS[:6]]
        store = InMemoryVectorStore.from_documents(documents, DeterministicFakeEmbedding(size=8))
        return {"retriever": store.as_retriever(search_kwargs={"k": 2})}
