"""`PrebuildKV` stores KV as a step of an `IngestionPipeline`."""

import asyncio
from collections.abc import Sequence
from typing import Any

from llama_index.core.schema import BaseNode, TransformComponent
from pydantic import Field

from llama_index_prefetch_rag.llm import PredictivePrefetchLLM


class PrebuildKV(TransformComponent):
    """This step stores the KV of its nodes. Put it after every step that changes their text."""

    llm: PredictivePrefetchLLM = Field(exclude=True)

    @classmethod
    def class_name(cls) -> str:
        return "PrebuildKV"

    def __call__(self, nodes: Sequence[BaseNode], **kwargs: Any) -> Sequence[BaseNode]:
        self.llm.prebuild(nodes)
        return nodes

    async def acall(self, nodes: Sequence[BaseNode], **kwargs: Any) -> Sequence[BaseNode]:
        return await asyncio.to_thread(self, nodes)

    def to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """Return the step's settings with the store's version, so that a new store is filled.

        A pipeline skips a step that has seen the same nodes with the same dict.
        """
        store = self.llm._engine.upkeep.store_version()
        return super().to_dict(**kwargs) | {"store": store, "codec": self.llm.codec}
