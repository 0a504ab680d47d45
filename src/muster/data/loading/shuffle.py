"""A stateless shuffle: a keyed permutation that is computed for just the positions that are needed.

The permutation is a Feistel network on the smallest even number of bits that holds the size. A result beyond the size
is fed through again (cycle walking), which ends because the cycle began within the size. Saved loader states depend on
every constant here.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8


def permute(positions: NDArray[np.int64], size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return the sample at each of `positions` in one epoch's shuffle of `range(size)`."""
    keys = np.frombuffer(hashlib.shake_128(b"%d %d" % (seed, epoch)).digest(8 * _ROUNDS), "<u8")
    half = max(((size - 1).bit_length() + 1) // 2, 3)  # on fewer bits, some orders are much likelier than others
    values = _encipher(positions.astype(np.uint64), keys, half)
    while len(outside := np.flatnonzero(values >= np.uint64(size))):
        values[outside] = _encipher(values[outside], keys, half)
    return values.astype(np.int64)


def _encipher(values: NDArray[np.uint64], keys: NDArray[np.uint64], half: int) -> NDArray[np.uint64]:
    bits, rest = np.uint64(half), np.uint64(64 - half)
    left, right = values >> bits, values & np.uint64((1 << half) - 1)
    for key in keys:
        mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, left ^ mixed >> rest
    result: NDArray[np.uint64] = left << bits | right
    return result
