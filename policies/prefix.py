"""Recognising a prompt's beginning without keeping the prompt."""

from itertools import accumulate
from zlib import crc32

# Blocks start at 256 bytes (about 64 tokens) and double after every 32, so a megabyte of prompt
# has some 230 of them and the match is still right to a few percent.
BLOCK_ENDS = list(accumulate(256 << (block // 32) for block in range(384)))


def fingerprint(prompt: bytes) -> list[int]:
    """Return a hash for each whole block, which stands for the prompt up to that block's end."""
    hashes = []
    start = running = 0
    size = len(prompt)
    for end in BLOCK_ENDS:
        if end > size:
            break
        running = crc32(prompt[start:end], running)
        hashes.append(running)
        start = end
    return hashes
