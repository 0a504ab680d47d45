"""Training from S3 through a cache that is a tenth of the corpus, beside litdata.

    python benchmarks/object_store.py --peers FOLDER [--megabytes 2560] [--rounds 3]

It needs root. The store is SeaweedFS on one test host, and the reader is one process on another. FOLDER has litdata,
as from `pip install --target FOLDER litdata`. Both sides read the same random tokens, shuffled, as batches of 16
samples of 2,048 tokens, from an empty cache, and do nothing with them. The clock starts after the imports. The rate is
taken from the first batch to half of the corpus, which is five times the cache, or to 15 s.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

SEQ_LEN, BATCH, MOST_SECONDS = 2048, 16, 15.0
SIDES = {
    "windows": "Muster, `shuffle_window` a third of the cache",
    "megatron": "Muster, Megatron's order",
    "litdata-64": "litdata, chunks of 64 MB (its default)",
    "litdata-8": "litdata, chunks of 8 MB",
}


def documents(megabytes: int) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """Yield the tokens and the lengths of 8 MiB of documents at a time."""
    random = np.random.default_rng(0)
    for _ in range(megabytes // 8):
        cuts = np.unique(random.integers(1, 1 << 22, 4096))
        yield random.integers(0, 50_000, 1 << 22, np.uint16), np.diff([0, *cuts, 1 << 22])


def write(megabytes: int, folder: str) -> None:
    import s3fs
    from litdata.streaming import Cache, TokensLoader

    from muster.data.corpus.writer import DocumentBlock, Writer

    os.mkdir(f"{folder}/muster")
    with Writer(f"{folder}/muster/web", np.dtype("<u2"), Path(folder)) as writer:
        for tokens, lengths in documents(megabytes):
            writer.add(DocumentBlock(tokens, lengths, np.ones_like(lengths), lengths[:0]))
        writer.finish({})
        writer.publish()
    for size in (64, 8):
        cache = Cache(f"{folder}/litdata-{size}", chunk_bytes=size << 20, item_loader=TokensLoader())
        # One item for each MiB, which is litdata's quickest layout: it then has few offsets to read.
        for index, item in enumerate(part for tokens, _ in documents(megabytes) for part in np.split(tokens, 8)):
            cache[index] = item
        cache.done()
        cache.merge()
    s3fs.S3FileSystem().put(f"{folder}/", "rig/", recursive=True, batch_size=2)


def read(side: str, megabytes: int, cache: str) -> None:
    import torch  # noqa: F401

    size = (megabytes << 20) // 10
    batches: Any
    if side.startswith("litdata"):
        import boto3  # noqa: F401
        from litdata.streaming import StreamingDataLoader, StreamingDataset, TokensLoader, downloader

        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # The test store has no TLS.
        began = time.perf_counter()
        options = {
            "cache_dir": cache,
            "max_cache_size": size,
            "shuffle": True,
            "item_loader": TokensLoader(SEQ_LEN + 1),
        }
        batches = StreamingDataLoader(StreamingDataset(f"s3://rig/{side}", **options), batch_size=BATCH)
    else:
        import s3fs  # noqa: F401

        from muster.data import Loader, gpt_datasets

        os.environ |= {"MUSTER_CACHE": cache, "MUSTER_STREAM_CACHE": str(size)}
        began, window = time.perf_counter(), size // 6 if side == "windows" else None
        train, _, _ = gpt_datasets("s3://rig/muster/web", seq_len=SEQ_LEN, shuffle_window=window)
        batches = Loader(train, BATCH, shuffle=False)
    running = iter(batches)
    next(running)
    first, count = time.perf_counter(), 0
    while count < (megabytes << 20) // 4 // (BATCH * SEQ_LEN) and time.perf_counter() - first < MOST_SECONDS:
        next(running)
        count += 1
    print(json.dumps([first - began, count * BATCH * SEQ_LEN / (time.perf_counter() - first)]), flush=True)
    os._exit(0)


def main() -> None:
    from tests.support.hosts import Rig
    from tests.support.s3 import S3

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", required=True, metavar="FOLDER")
    parser.add_argument("--megabytes", type=int, default=2560)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with Rig(2) as rig, tempfile.TemporaryDirectory() as scratch:
        merged = os.environ | S3(rig).env | {"PYTHONPATH": args.peers, "LITDATA_DISABLE_VERSION_CHECK": "1"}
        env = {name: value for name, value in merged.items() if value is not None}

        def on_host(*arguments: object) -> str:
            os.mkdir(folder := f"{scratch}/folder")
            argv = [*rig.on("n1"), sys.executable, __file__, "inside", *map(str, arguments), folder]
            result = subprocess.run(argv, env=env, text=True, capture_output=True)
            shutil.rmtree(folder)
            if result.returncode and str(arguments[0]).startswith("litdata"):
                print(f"{arguments[0]} failed: {result.stderr.splitlines()[-1]}", file=sys.stderr)
                return "[NaN, NaN]"
            if result.returncode:
                raise SystemExit(result.stderr)
            return result.stdout

        on_host("write", args.megabytes)
        results: dict[str, list[list[float]]] = {side: [] for side in SIDES}
        for _ in range(args.rounds):
            for side, found in results.items():
                found.append(json.loads(on_host(side, args.megabytes).splitlines()[-1]))
    print("| Medians | Seconds to the first batch | Million tokens a second |\n|---|---|---|")
    for side, found in results.items():
        first, rate = map(statistics.median, zip(*found, strict=True))
        print(f"| {SIDES[side]} | {first:.2f} | {rate / 1e6:.1f} |")


if __name__ == "__main__":
    if sys.argv[1:2] != ["inside"]:
        main()
    elif sys.argv[2] == "write":
        write(int(sys.argv[3]), sys.argv[4])
    else:
        read(sys.argv[2], int(sys.argv[3]), sys.argv[4])
