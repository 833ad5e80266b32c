"""This module decides how much memory the KV that is kept between calls may take."""

from prefetch_rag.model.device_memory import free_bytes
from prefetch_rag.model.runtime import Runtime
from prefetch_rag.util.memory import total_memory

MIN_BYTES = 512 * 2**20
MAX_TOKENS = 65_536
MACHINE_SHARE = 1 / 8


def kept_bytes(runtime: Runtime, memory_cap_mb: float | None) -> float:
    """Return the room for hot chunks, which is also the room for prefixes and chats."""
    if memory_cap_mb is not None:
        return memory_cap_mb * 2**20 / 2
    tokens = min(runtime.window, MAX_TOKENS)
    # The tenth is for what an entry holds beside its KV.
    wanted = max(MIN_BYTES, 1.1 * runtime.kv_bytes(tokens, bool(runtime.why_plain(tokens))))
    return min(wanted, MACHINE_SHARE * min(total_memory(), free_bytes(runtime.device)))
