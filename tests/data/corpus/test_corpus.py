"""Megatron's pair of files: reading, writing, and refusing those that are unsound."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from muster import data
from muster.data.corpus import merge
from muster.data.corpus.reader import HEADER, MAGIC
from muster.data.corpus.writer import DocumentBlock, Writer
from muster.data.tokenizers import spec
from tests.data.corpora import GPT2, from_hub, ids, jsonl, megatron, pair


def write(prefix, documents, dtype="<u2", modes=()):
    sequences = [sequence for document in documents for sequence in document]
    tokens = np.array([token for sequence in sequences for token in sequence], np.int64)
    batch = DocumentBlock(
        tokens, np.array([*map(len, sequences)]), np.array([*map(len, documents)]), np.array(modes, int)
    )
    with Writer(str(prefix), np.dtype(dtype), prefix.parent) as writer:
        writer.add(batch)
        writer.finish({})
        writer.publish()
    return prefix


def patch(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["a", "b", "c", "edge", "edge_noeod"])
def test_golden_bytes(golden, name):
    source = golden / f"{name.removesuffix('_noeod')}.jsonl"
    corpus = data.prepare(source, from_hub(GPT2), append_eod=name != "edge_noeod")
    assert pair(corpus.prefix) == pair(golden / f"{name}_text_document")


def test_golden_multimodal_bytes(golden, tmp_path):
    ours = write(tmp_path / "m", [[[1, 70000, 3], [4, 5]], [[2147483647]]], "<i4", [0, 1, 1])
    assert pair(ours) == pair(golden / "multimodal_int32")
    theirs = data.open(golden / "multimodal_int32")
    assert (theirs.modes.tolist(), theirs.document(0).tolist()) == ([0, 1, 1], [1, 70000, 3, 4, 5])
    assert merge.merge([theirs, theirs], str(tmp_path / "twice")).modes.tolist() == [0, 1, 1] * 2


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron_reads_ours_and_we_read_its(tmp_path, dtype):
    documents = [[[1, 2, 3], [4]], [], [[60000, 0]]]
    builder = megatron().IndexedDatasetBuilder(str(tmp_path / "its.bin"), dtype)
    for document in documents:
        builder.add_document([token for sequence in document for token in sequence], [*map(len, document)])
    builder.finalize(str(tmp_path / "its.idx"))
    ours = megatron().IndexedDataset(str(write(tmp_path / "ours", documents, dtype)))
    assert [each.tolist() for each in ours[0:3]] == ids(tmp_path / "its") == [[1, 2, 3], [4], [60000, 0]]
    assert pair(tmp_path / "ours") == pair(tmp_path / "its")
    assert ours.document_indices.tolist() == data.open(tmp_path / "its").documents.tolist() == [0, 2, 2, 3]


def test_multimodal_bytes_are_megatrons_and_merging_keeps_the_modes(tmp_path):
    builder = megatron().IndexedDatasetBuilder(str(tmp_path / "its.bin"), np.int32, multimodal=True)
    builder.add_document([1, 70000, 3], [2, 1], [0, 1])
    builder.finalize(str(tmp_path / "its.idx"))
    assert pair(write(tmp_path / "ours", [[[1, 70000], [3]]], "<i4", [0, 1])) == pair(tmp_path / "its")
    theirs = data.open(tmp_path / "its")
    assert merge.merge([theirs, theirs], str(tmp_path / "twice")).modes.tolist() == [0, 1, 0, 1]


def test_sequences_are_read_only_views_that_pickle_by_name(tmp_path):
    corpus = data.open(f"{write(tmp_path / 'c', [[[1, 2]], [[3] * 5000]])}.bin")
    assert np.shares_memory(corpus[-1], corpus.tokens) and not corpus[0].flags.writeable
    assert len(pickle.dumps(corpus)) < 1000 and ids(pickle.loads(pickle.dumps(corpus)))[0] == [1, 2]
    with pytest.raises(IndexError, match="no sequence 2"):
        corpus[2]
    with pytest.raises(IndexError, match="no document 2"):
        corpus.document(2)


@pytest.mark.parametrize(
    ("largest", "dtype"), [(65498, "uint16"), (65499, "int32"), (65535, "int32"), (65536, "int32"), (128000, "int32")]
)
def test_ids_get_a_type_that_holds_them(tmp_path, largest, dtype):
    corpus = data.prepare(jsonl(tmp_path / "a.jsonl", [f"1 {largest - 1}"]), spec.null(largest))
    assert (corpus.dtype, ids(corpus)) == (dtype, [[1, largest - 1, largest]])


def test_an_id_that_would_wrap_is_not_written(tmp_path):
    with pytest.raises(data.DataError, match="65,536 does not fit"):
        write(tmp_path / "c", [[[65535, 65536]]])
    assert not list(tmp_path.iterdir())


def test_offsets_pass_32_bits(tmp_path):
    lengths = np.array([(1 << 30) + 1, 1 << 30, 2], "<i4")
    with Writer(str(tmp_path / "c"), np.dtype("<u2"), tmp_path) as writer:
        writer.add(
            DocumentBlock(lengths[:0], lengths, np.ones(3, int), lengths[:0])
        )  # the tokens are a sparse file, below
        writer.finish({})
        writer.publish()
    (tmp_path / "c.manifest.json").unlink()
    patch(tmp_path / "c.bin", (1 << 32) + 2, np.array([7, 8], "<u2").tobytes())
    corpus = data.open(tmp_path / "c")
    assert corpus.pointers.tolist() == [0, (1 << 31) + 2, (1 << 32) + 2]
    assert corpus[2].tolist() == corpus.document(2).tolist() == [7, 8]


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda idx, bin: cut(bin, -2), r"c\.bin and .*c\.idx do not belong together"),
        (lambda idx, bin: cut(bin, -1), "do not belong together"),
        (lambda idx, bin: cut(idx, -8), r"c\.idx is damaged: its header implies"),
        (lambda idx, bin: cut(idx, 0), r"c\.idx is damaged"),
        (lambda idx, bin: bin.unlink(), r"cannot read .*c\.bin"),
        (lambda idx, bin: patch(idx, 0, b"TNTIDX"), "does not begin with the header of a Megatron index"),
        (lambda idx, bin: patch(idx, 17, b"\x09"), "type 9"),
        (lambda idx, bin: patch(idx, 0, HEADER.pack(MAGIC, 1, 8, 1 << 62, 4)), "implies"),
        (lambda idx, bin: patch(idx, HEADER.size, b"\x09"), "lengths and offsets disagree"),
        (lambda idx, bin: patch(idx, HEADER.size + 36 + 8, b"\x03"), "out of order"),
    ],
)
def test_a_damaged_pair_is_refused_without_a_manifest(tmp_path, harm, message):
    write(tmp_path / "c", [[[1, 2]], [[3]], [[4, 5, 6]]])
    (tmp_path / "c.manifest.json").unlink()
    harm(tmp_path / "c.idx", tmp_path / "c.bin")
    with pytest.raises(data.DataError, match=message):
        data.open(tmp_path / "c")


def test_another_bin_of_the_same_size_is_refused(tmp_path):
    write(tmp_path / "c", [[[1, 2]]])
    shutil.copy(f"{write(tmp_path / 'other', [[[1, 3]]])}.bin", tmp_path / "c.bin")
    with pytest.raises(data.DataError, match=r"c\.bin is not the file that was prepared"):
        data.open(tmp_path / "c")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "newer version of Muster"), ({"files": {}}, "damaged"), ({"inputs": 3}, "damaged")],
)
def test_a_manifest_that_cannot_be_used_is_named(tmp_path, change, message):
    path = Path(f"{write(tmp_path / 'c', [[[1]]])}.manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(data.DataError, match=rf"c\.manifest\.json .*{message}"):
        data.open(tmp_path / "c")


@pytest.mark.parametrize("typed", ["web", ""])
def test_the_output_prefix_or_folder_leads_to_the_corpus(tmp_path, typed):
    write(tmp_path / "web_text_document", [[[1]]])
    with pytest.raises(data.DataError, match=r"did you mean .*web_text_document\?"):
        data.open(tmp_path / typed)
