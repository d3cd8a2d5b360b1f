"""The baseline codec, as the field uses it: XOR, zstd level 1, and an XXH3 of each tensor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash
import zstandard


def encode(old, new, threads):
    def encode_one(name):
        patch = zstandard.ZstdCompressor(level=1).compress(old[name] ^ new[name])
        return patch, xxhash.xxh3_128_hexdigest(new[name])

    names = sorted(new, key=lambda name: -new[name].size)
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(names, pool.map(encode_one, names), strict=True))


def decode_in_place(weights, encoded, threads):
    def decode_one(name):
        patch, expected = encoded[name]
        weights[name] ^= np.frombuffer(zstandard.ZstdDecompressor().decompress(patch), np.uint8)
        assert xxhash.xxh3_128_hexdigest(weights[name]) == expected

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(decode_one, encoded))
