import gc
import sys

import chromadb
import pytest
from hypothesis import settings
from langchain_chroma import Chroma
from langchain_core.documents import Document
from langchain_huggingface import HuggingFaceEmbeddings
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.schema import TextNode
from llama_index.vector_stores.chroma import ChromaVectorStore

from langchain_prefetch_rag import PredictivePrefetchLLM
from prefetch_rag.cli.main import run
from prefetch_rag.corpus.manifest import EMBEDDER
from prefetch_rag.engine.components import Components
from prefetch_rag.reuse.calibration import survey
from tests.helpers import SMALL_MODEL
from tests.seams import built_from, watch_picks, watch_steps
from tests.tiny import ROWS, tiny_model, tiny_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFETCH_RAG_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ANONYMIZED_TELEMETRY", "False")
        patch.setattr(survey, "PROMPTS", (0, 1, 2))
        patch.setattr(survey, "REHEARSED", 1)
        yield


@pytest.fixture
def store(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def components():
    """What the LLMs of `make_llm` are built from. Change it before making one."""
    return Components()


@pytest.fixture
def make_llm(store, components):
    """Make an LLM on a tiny model, in fp32. Its repair share is set, so that even a short prompt
    uses stored KV."""

    def make(model=None, tokenizer=None, kind=PredictivePrefetchLLM, **options):
        defaults = {"store": store, "dtype": "float32", "max_new_tokens": 12, "build_misses": False}
        defaults["repair_share"] = 0.15
        model, tokenizer = model or tiny_model(), tokenizer or tiny_tokenizer()
        return built_from(components, kind)(model=model, tokenizer=tokenizer, **defaults | options)

    return make


@pytest.fixture
def computed(components):
    """The positions that each step computed, for each sequence in it."""
    positions = []
    watch_steps(components, lambda _, steps: positions.extend(step.positions for step in steps))
    return positions


@pytest.fixture
def steps(components):
    """Each sequence's part in each step."""
    seen = []
    watch_steps(components, lambda _, parts: seen.extend(parts))
    return seen


@pytest.fixture
def picked(components):
    """Every token that a sampler has picked."""
    tokens = []
    watch_picks(components, lambda token, _: tokens.append(token))
    return tokens


@pytest.fixture
def scores(components):
    """Those that each token was picked from."""
    rows = []
    watch_picks(components, lambda _, logits: rows.append(logits))
    return rows


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["prefetch-rag", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            run()
        return exit.value.code or 0, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def corpus():
    return [Document(row["text"], id=row["id"]) for row in ROWS[:12]]


@pytest.fixture(scope="session")
def embeddings():
    return HuggingFaceEmbeddings(model_name=EMBEDDER)


@pytest.fixture(scope="session")
def chroma(corpus, embeddings, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("chroma"))
    return Chroma.from_documents(corpus, embeddings, persist_directory=folder)


@pytest.fixture(scope="session")
def real_llm(corpus, tmp_path_factory):
    """The real small model at its default settings, with the corpus prebuilt."""
    store = tmp_path_factory.mktemp("kv")
    llm = PredictivePrefetchLLM(model=SMALL_MODEL, store=store, max_new_tokens=32)
    llm.prebuild(corpus)
    return llm


@pytest.fixture(scope="session")
def nodes(corpus):
    return [TextNode(id_=d.id, text=d.page_content, metadata={"file": d.id}) for d in corpus]


@pytest.fixture(scope="session")
def llama_index(nodes, embeddings, tmp_path_factory):
    class MiniLm(BaseEmbedding):
        def _get_text_embedding(self, text):
            return embeddings.embed_query(text)

        async def _aget_query_embedding(self, query):
            return embeddings.embed_query(query)

        _get_query_embedding = _get_text_embedding

    collection = chromadb.PersistentClient(tmp_path_factory.mktemp("li")).create_collection("docs")
    storage = StorageContext.from_defaults(vector_store=ChromaVectorStore(collection))
    return VectorStoreIndex(nodes, storage_context=storage, embed_model=MiniLm())


def pytest_collection_modifyitems(items):
    for item in items:
        if {"real_llm", "embeddings", "trained"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    # Files with slow tests go first, so that no worker is left alone with one at the end.
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)
    gc.freeze()  # each full collection would otherwise walk every imported library


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked
