"""Both frameworks' agents, with a retrieval tool and a scripted model."""

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.tools import create_retriever_tool
from llama_index.core.agent.workflow import AgentStream, FunctionAgent
from llama_index.core.tools import FunctionTool

import llama_index_prefetch_rag
from prefetch_rag import collect_reports
from tests.helpers import documents, retriever_of
from tests.model.text.test_structured_output import Finding
from tests.seams import script
from tests.templates import FAMILIES
from tests.tiny import A, B, ids_of

CALL = '<tool_call>\n{"name": "search", "arguments": {"query": "revenue"}}'
ASKED = {"messages": [("user", "What was the total?")]}
SEARCH = create_retriever_tool(retriever_of(lambda _: documents(a=A, b=B)), "search", "Finds text.")


@pytest.fixture(params=["qwen3", "smollm3", "gemma3"])
def make_agents_llm(request, make_llm, components):
    def make(*answers, **options):
        family = FAMILIES[request.param]
        script(components, family.tokenizer(), answers)
        llm = make_llm(family.model(), family.tokenizer(), max_new_tokens=200, **options)
        llm.prebuild([A, B])
        return llm

    return make


def assert_only_new_text_is_computed(reports):
    (first, second, third), stored = reports, len(ids_of(A + B)) - 6
    assert [chunk.hit for chunk in second.chunks] == [True, True]
    assert second.reused_tokens > first.prompt_tokens + stored
    assert third.reused_tokens > second.prompt_tokens + stored


async def test_a_langchain_agent_streams_and_reads_its_tools_chunks_from_the_store(make_agents_llm):
    agent = create_agent(
        make_agents_llm(CALL, CALL, "It was ten.", repair_share=0),
        [SEARCH],
        system_prompt="Search.",
    )
    with collect_reports() as reports:
        pieces = [each async for each, _ in agent.astream(ASKED, stream_mode="messages")]
    said = [each.text for each in pieces if each.type == "AIMessageChunk" and each.text]
    assert ("".join(said), len(said) > 1) == ("It was ten.", True)
    assert_only_new_text_is_computed(reports)


@pytest.mark.parametrize("strategy", [lambda schema: schema, ToolStrategy], ids=["own", "tool"])
def test_a_langchain_agent_answers_in_its_response_format(make_agents_llm, strategy):
    last = (
        '<tool_call>\n{"name": "Finding", "arguments": ' if strategy is ToolStrategy else '{"year'
    )
    llm = make_agents_llm(CALL, last)
    result = create_agent(llm, [SEARCH], response_format=strategy(Finding)).invoke(ASKED)
    assert isinstance(result["structured_response"], Finding)
    assert A in result["messages"][2].content
    assert llm.profile["tool_calling"] and llm.profile["max_input_tokens"] == 2048 - 200


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_llama_index_agent_reads_its_tools_chunks_from_the_store(
    make_agents_llm, streaming
):
    def search(query: str) -> str:
        """Finds text."""
        return f"{A}\n\n{B}"

    llm = make_agents_llm(
        CALL,
        CALL,
        "It was ten.",
        repair_share=0,
        kind=llama_index_prefetch_rag.PredictivePrefetchLLM,
    )
    agent = FunctionAgent(llm=llm, tools=[FunctionTool.from_defaults(search)], streaming=streaming)
    with collect_reports() as reports:
        running = agent.run("What was the total?")
        deltas = [it.delta async for it in running.stream_events() if isinstance(it, AgentStream)]
        assert (str(await running), "".join(deltas)) == ("It was ten.", "It was ten." * streaming)
    assert_only_new_text_is_computed(reports)
