"""A seal is a checksum at the end of a file that is used as raw memory."""

import xxhash

SEAL_BYTES = 16


def seal_of(content: bytes | memoryview) -> bytes:
    return xxhash.xxh3_128_digest(content)


def is_sealed(content: bytes | memoryview) -> bool:
    return seal_of(content[:-SEAL_BYTES]) == content[-SEAL_BYTES:]
