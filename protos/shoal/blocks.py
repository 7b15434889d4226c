"""Names for the prefixes of a token sequence, by which a shard tells routers what it has cached."""

import hashlib
import struct
from collections.abc import Sequence

# Fixed, so that a router hashes a prompt once whatever the page sizes of its shards.
BLOCK_TOKENS = 64
_BLOCK = struct.Struct(f"<Q{BLOCK_TOKENS}i")


def salt_hash(cache_salt: str) -> int:
    """What comes before the first block, as `previous`."""
    return _hash(cache_salt.encode(), person=b"salt") if cache_salt else 0


def block_hashes(token_ids: Sequence[int], previous: int = 0) -> list[int]:
    """A 64-bit hash for each full block, which covers the blocks before it too.

    To carry a chain on, give the tokens that follow a block, and that block's hash as `previous`.
    """
    hashes = []
    for end in range(BLOCK_TOKENS, len(token_ids) + 1, BLOCK_TOKENS):
        previous = _hash(_BLOCK.pack(previous, *token_ids[end - BLOCK_TOKENS : end]))
        hashes.append(previous)
    return hashes


def _hash(data: bytes, person: bytes = b"") -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8, person=person).digest(), "little")
