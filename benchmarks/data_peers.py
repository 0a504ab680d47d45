"""Tokenize JSON Lines with another tool, as its manual shows. benchmarks/data.py times each as a whole command.

python benchmarks/data_peers.py datasets|datatrove|builder INPUT TOKENIZER_FOLDER OUTPUT_FOLDER WORKERS
"""

import json
import multiprocessing
import sys
from pathlib import Path
from typing import Any


def with_datasets(source: Path, tokenizer: str, output: Path, workers: int) -> None:
    """Tokenize with `datasets.map`."""
    import datasets
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(tokenizer)
    rows = datasets.load_dataset("json", data_files=str(source), split="train", cache_dir=str(output))
    rows.map(
        lambda batch: loaded(batch["text"], add_special_tokens=False, return_attention_mask=False),
        batched=True,
        num_proc=workers,
        remove_columns=rows.column_names,
    )


def with_datatrove(source: Path, tokenizer: str, output: Path, workers: int) -> None:
    """Tokenize with datatrove, which gives a whole file to one task whose tokenizer uses every core."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    from muster.data.tokenizers import spec

    eos = spec.find(tokenizer).config.get("eos_token", "<|endoftext|>")
    steps = [
        JsonlReader(str(source.parent), glob_pattern=source.name, recursive=False),
        DocumentTokenizer(
            str(output), tokenizer_name_or_path=f"{tokenizer}/tokenizer.json", eos_token=eos, shuffle_documents=False
        ),
    ]
    LocalPipelineExecutor(steps, logging_dir=str(output / "logs")).run()


_tokenizer: Any = None  # set before the pool forks


def _encode(line: str) -> list[int]:
    return [*_tokenizer.encode(json.loads(line)["text"], add_special_tokens=False), _tokenizer.eos_token_id]


def with_builder(source: Path, tokenizer: str, output: Path, workers: int) -> None:
    """Tokenize as Megatron's `preprocess_data.py` does, for when there is no checkout of Megatron."""
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
    from transformers import AutoTokenizer

    global _tokenizer
    _tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    builder = IndexedDatasetBuilder(str(output / "out.bin"), DType.optimal_dtype(len(_tokenizer)))
    with source.open(encoding="utf-8") as lines, multiprocessing.get_context("fork").Pool(workers) as pool:
        for ids in pool.imap(_encode, lines, 32):
            builder.add_document(ids, [len(ids)])
    builder.finalize(str(output / "out.idx"))


if __name__ == "__main__":
    peer, source, tokenizer, output, workers = sys.argv[1:]
    globals()[f"with_{peer}"](Path(source), tokenizer, Path(output), int(workers))
