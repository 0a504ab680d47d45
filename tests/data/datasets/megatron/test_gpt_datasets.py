"""`gpt_datasets`, beside the golden cases and the installed megatron-core."""

import json
import pickle
import shutil
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tokenizers

from muster import data
from muster.data import DataError
from muster.data.corpus.reader import Corpus
from muster.data.datasets.megatron import indices
from tests.support import megatron_peer as peer

EOD = 9
INDICES = ("document_index", "sample_index", "shuffle_index")


def write_corpus(prefix, lengths, seed=0, dtype="<u2"):
    """Ids from 0 to 9, so that EOD and any pad are frequent."""
    lengths, count = np.array(lengths, "<i4"), len(lengths)
    tokens = np.random.default_rng(seed).integers(0, 10, lengths.sum()).astype(dtype)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"<u2": 8, "<i4": 4, "<f4": 7}[dtype], count, count + 1)
    pointers = (lengths.cumsum() - lengths).astype("<i8") * tokens.itemsize
    prefix.with_suffix(".idx").write_bytes(b"".join([header, lengths, pointers, np.arange(count + 1, dtype="<i8")]))
    prefix.with_suffix(".bin").write_bytes(tokens.tobytes())
    return str(prefix)


@pytest.fixture
def a(tmp_path):
    return write_corpus(tmp_path / "a", range(1, 41))


@pytest.fixture
def b(tmp_path):
    return write_corpus(tmp_path / "b", [17] * 30, seed=1)


def assert_same_item(ours, theirs):
    assert tuple(ours) == peer.FIELDS
    for field in peer.FIELDS:
        expected = np.asarray(theirs[field])
        assert (ours[field].dtype, ours[field].tolist()) == (expected.dtype, expected.tolist()), field


@pytest.mark.parametrize("kind", ["gpt", "blend"])
def test_the_golden_cases(golden, kind):
    arrays, compared = np.load(golden / f"{kind}_cases.npz"), set()
    for case in json.loads((golden / f"{kind}_cases.json").read_text()):
        blend, options = peer.golden_arguments(case, golden)
        for split, dataset in zip(indices.SPLITS, data.gpt_datasets(blend, **options), strict=True):
            name, expected = f"{case['name']}.{split}", case["expected"][split]
            assert (dataset is None) == (expected is None), name
            if dataset is None:
                continue
            assert peer.summary(dataset).items() <= expected.items(), name
            parts = {f"{name}.part{number}": part for number, part in enumerate(getattr(dataset, "datasets", ()))}
            for path, owner in {name: dataset, **parts}.items():
                for key in (key for key in arrays if key.rpartition(".")[0] == path and key.endswith("_index")):
                    np.testing.assert_array_equal(getattr(owner, key.rpartition(".")[2]), arrays[key], strict=True)
                    compared.add(key)
    assert compared == {key for key in arrays if key.endswith("_index")}


@pytest.mark.parametrize("seed", range(48))
def test_random_settings_give_megatrons_items(tmp_path, seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    form = ("alone", "weighted", "alone", "unweighted")[seed % 4]
    names = ("eod_mask_loss", "reset_position_ids", "add_extra_token", "drop_last_valid")
    flags = {name: pick(False, True) for name in names}
    # Megatron asserts on a partial sample that ends in an empty sequence.
    empty = pick(0, 0.2) if flags["drop_last_valid"] or not flags["add_extra_token"] else 0
    blend = []
    for part in range(1 if form == "alone" else pick(2, 3)):
        lengths = random.integers(3, pick(8, 40), 60) * (random.random(60) > empty)
        prefix = write_corpus(tmp_path / f"part{part}", lengths, seed + part, pick("<u2", "<i4"))
        blend += [str(pick(1, 0.3, 2.5)), prefix] if form == "weighted" else [prefix]
    options = {
        "seq_len": pick(2, 5, 16),
        "seed": seed,
        "split": pick("60,20,20", "2 1", "0.7/0/0.3", "0,1"),
        "num_samples": [pick(*[None] * (form != "weighted"), 0, 7, int(random.integers(150))) for _ in range(3)],
        "eod_id": EOD,
        "pad_id": pick(None, 3, 11, EOD),
        **flags,
    }
    references = peer.datasets(blend, tmp_path / "theirs", **options)
    for ours, theirs in zip(data.gpt_datasets(blend, **options), references, strict=True):
        assert (ours is None) == (theirs is None)
        assert len(ours or ()) == len(theirs or ())
        for part, reference in zip(
            getattr(ours, "datasets", [ours]), getattr(theirs, "datasets", [theirs]), strict=True
        ):
            if part is not None:
                # Megatron would keep the first item's loss mask, with its padding, for all later ones.
                reference.masks_and_position_ids_are_cacheable = False
                for name in INDICES:
                    np.testing.assert_array_equal(getattr(part, name), getattr(reference, name), strict=True)
        # A loader reads whole batches, in another way than single items.
        batches = list(data.Loader(ours, 5, shuffle=False, drop_last=False)) if ours else []
        for index in range(len(ours or ())):
            assert_same_item(ours[index], expected := theirs[index])
            assert_same_item({name: rows[index % 5].numpy() for name, rows in batches[index // 5].items()}, expected)


def check_sample_index(lengths, epochs, seq_len, extra, drop_last):
    lengths = np.array(lengths, np.int32)
    documents = np.random.default_rng(0).permutation(np.tile(np.arange(len(lengths), dtype=np.int32), epochs))
    tokens = int(lengths.sum(dtype=np.int64))
    count = indices.sample_count(epochs * tokens, seq_len, extra, drop_last)
    expected = peer.compiled().build_sample_idx_int32(lengths, documents, seq_len, epochs, tokens, drop_last, extra)
    ours = indices.sample_index(lengths, documents, seq_len, extra, count, np.int32)
    np.testing.assert_array_equal(ours, expected, strict=True)
    return count


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_sample_index_across_chunks_and_empty_sequences(extra, drop_last, monkeypatch):
    monkeypatch.setattr(indices, "_CHUNK", 8)
    random = np.random.default_rng(extra)
    for _ in range(300):
        lengths = random.integers(0, random.choice([2, 9, 300]), 30) * (random.random(30) < random.random())
        check_sample_index([*lengths, 2], int(random.integers(1, 4)), int(random.integers(2, 12)), extra, drop_last)


@pytest.mark.parametrize(("tokens", "error"), [((1 << 24) + 2, -1), ((1 << 30) + 1, 0), ((1 << 24) + 4, 1)])
def test_the_ceiling_is_in_float32(tokens, error):
    seq_len = {-1: 4096, 0: 4096, 1: 1549}[error]
    assert check_sample_index([tokens - 5, 5], 1, seq_len, 1, False) == -(-(tokens - 1) // seq_len) + error


def test_a_stream_of_more_than_2_to_the_32_tokens():
    assert check_sample_index([2_000_000_000, 7, 1_999_999_999], 3, 100_003, 1, True) > 100_000


@pytest.mark.parametrize("lengths", [[20_000_000], [5] * 4_000_000], ids=["long", "short"])
def test_the_sample_index_takes_little_memory_besides_itself(lengths):
    lengths, documents = np.array(lengths, np.int32), np.arange(len(lengths), dtype=np.int32)
    tracemalloc.start()
    index = indices.sample_index(lengths, documents, 4, 1, 4_000_000, np.int32)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - index.nbytes < 4 << 20


@pytest.fixture(params=["alone", "blended"])
def train(request, a, b):
    return data.gpt_datasets(a if request.param == "alone" else [1, a, 2, b], seq_len=8, num_samples=[3000])[0]


def test_indices_of_every_kind(train):
    size = len(train)
    assert_same_item(train[-1], train[np.uint32(size - 1)])
    assert_same_item(train[np.int64(-size)], train[0])
    assert sum(1 for _ in train) == size
    for index in (size, -size - 1):
        with pytest.raises(IndexError, match=f"has {size:,}"):
            train[index]


def test_items_share_no_memory(train):
    before, item = pickle.loads(pickle.dumps(train[0])), train[0]
    for number, array in enumerate(item.values()):
        array[:] = 100 + number
    assert [set(array) for array in item.values()] == [{100}, {101}, {102}, {103}]
    assert_same_item(train[0], before)


@pytest.mark.integration
def test_a_pickle_holds_paths_and_another_process_reads_it_without_torch(train):
    pickled = pickle.dumps(train)
    assert len(pickled) < 2000
    code = "import pickle, sys; d = pickle.load(sys.stdin.buffer); print(d[5], d.fingerprint, 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], input=pickled, timeout=60)
    assert output.decode() == f"{train[5]} {train.fingerprint} False\n"


def test_indices_are_built_once_and_mapped(a, monkeypatch):
    first = data.gpt_datasets(a, seq_len=8)[0]
    monkeypatch.setattr(indices, "build", lambda *_: pytest.fail("built again"))
    second = data.gpt_datasets(a, seq_len=8, eod_id=EOD, eod_mask_loss=True)[0]
    assert not second.sample_index.flags.writeable
    np.testing.assert_array_equal(first.shuffle_index, second.shuffle_index)


def test_the_fingerprint_follows_content_and_settings_but_not_paths(tmp_path, a, b):
    def fingerprint(blend=a, **options):
        return data.gpt_datasets(blend, **{"seq_len": 8, "num_samples": [50], "eod_id": EOD} | options)[0].fingerprint

    for suffix in (".bin", ".idx"):
        shutil.copy(a + suffix, tmp_path / f"copy{suffix}")
    assert {fingerprint(each) for each in (tmp_path / "copy", [a], data.open(a), (data.open(a),))} == {fingerprint()}
    assert fingerprint(["30", a, "70", b]) == fingerprint([3, tmp_path / "copy", np.float64(7), data.open(b)])
    blends = [a, write_corpus(tmp_path / "c", range(1, 41), seed=5), [a, b], [b, a], [1, a, 1, b], [1, a, 2, b]]
    changes = {"seed": 1, "seq_len": 9, "split": "9,1", "num_samples": [500], "pad_id": 3, "add_extra_token": False}
    changes |= {"eod_mask_loss": True, "reset_position_ids": True}
    found = [*map(fingerprint, blends), *(fingerprint(**{name: value}) for name, value in changes.items())]
    assert len(set(found)) == len(found)


def test_eod_comes_from_the_manifest(a, monkeypatch):
    given = data.gpt_datasets(a, seq_len=32, eod_id=EOD, eod_mask_loss=True)[0]
    monkeypatch.setattr(Corpus, "eod_id", EOD)
    assert peer.summary(data.gpt_datasets(a, seq_len=32, eod_mask_loss=True)[0]) == peer.summary(given)


def test_notices(a, b, monkeypatch, capsys):
    data.gpt_datasets([a, b], seq_len=8)
    assert capsys.readouterr().err == ""
    assert len(data.gpt_datasets(a, seq_len=1000)[0]) == 0
    assert "the train set is empty" in capsys.readouterr().err
    data.gpt_datasets([a, b], seq_len=8, num_samples=[1000])
    assert "165 samples, not the 1,000 requested" in capsys.readouterr().err


def test_a_blend_whose_ids_mean_different_tokens_is_refused(tmp_path, capsys):
    (tmp_path / "rows.txt").write_text("a b a b\n" * 9)

    def corpus(words):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "a"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.save(str(tmp_path / f"{words}.json"))
        return data.prepare(tmp_path / "rows.txt", tmp_path / f"{words}.json", append_eod=False)

    first, swapped, extended = map(corpus, ("ab", "ba", "abc"))
    assert len(data.gpt_datasets([first, extended], seq_len=4)[0]) == 16
    for blend in ([first, swapped], [extended, first, swapped]):
        with pytest.raises(data.DataError, match=r"(?s)different tokenizers.*ba\.json.*--allow-mixed-tokenizers"):
            data.gpt_datasets(blend, seq_len=4)
    assert len(data.gpt_datasets([first, swapped], seq_len=4, allow_mixed_tokenizers=True)[0]) == 16
    assert "were prepared with different tokenizers" in capsys.readouterr().err


def test_a_partial_sample_that_ends_in_an_empty_sequence(tmp_path):
    prefix = write_corpus(tmp_path / "c", [6, 0, 0, 0, 0])
    _, valid, _ = data.gpt_datasets(prefix, seq_len=8, split="0,1", drop_last_valid=False)
    assert valid.sample_index[-1].tolist() == [4, -1]  # on which Megatron asserts
    assert valid[0]["tokens"].tolist() == [*data.open(prefix)[0], 0, 0]
    assert valid[0]["loss_mask"].tolist() == [1] * 5 + [0] * 3


@pytest.mark.integration
def test_a_large_blend_under_a_low_limit_on_open_files(a):
    code = f"""if True:
        import resource
        from muster import data
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        print(len(data.gpt_datasets([{a!r}] * 200, seq_len=400)[0]))
    """
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60) == b"400\n"


@pytest.mark.parametrize(
    ("blend", "options", "said"),
    [
        *[
            ("A", {"split": split}, "cannot parse the split")
            for split in ("", "0,0", "1,1,1,1", "1.2.3", "9,-1", "1e3")
        ],
        ("A", {"split": (9, 1)}, "must be a string"),
        ("A", {"split": "999,1", "num_samples": (5, 5)}, "the valid split of .*a has no tokens"),
        ("A", {"seq_len": 0}, "seq_len must be"),
        ("A", {"seed": -1}, "seed must be"),
        ("A", {"num_samples": 5}, "train, valid, test"),
        ("A", {"num_samples": (-1,)}, "num_samples must be"),
        ("A", {"num_samples": (10**14,)}, "would take"),
        ("1 A 1 B", {"num_samples": (10**14,)}, "would take"),
        ("A", {"reset_position_ids": True}, "pass eod_id"),
        ("1 A 1 B", {}, "num_samples must give the length of the train set"),
        ("A B", {"seq_len": 600}, "b is too short for one sample"),
        *[(f"{weight} A 1 B", {}, "above zero") for weight in ("0", "-1", "nan", "inf", "B")],
        ("1 A B", {}, "'1' where a corpus should be"),
        ("A 1", {}, "'1' where a corpus should be"),
        ("", {}, "1 to 32,766 corpora"),
    ],
)
def test_bad_arguments(a, b, blend, options, said):
    with pytest.raises(DataError, match=said):
        data.gpt_datasets([{"A": a, "B": b}.get(word, word) for word in blend.split()], **{"seq_len": 8} | options)


def test_a_corpus_of_floats_is_refused(tmp_path):
    with pytest.raises(DataError, match="not token ids"):
        data.gpt_datasets(write_corpus(tmp_path / "c", [20], dtype="<f4"), seq_len=8)


def test_a_blend_that_overdraws_a_part_is_refused_as_in_megatron(tmp_path):
    prefix = write_corpus(tmp_path / "c", [2])
    blend = ["1000", prefix, *["1", prefix] * 20]
    options = {"seq_len": 2, "seed": 1, "split": "1", "num_samples": (50, 0, 0), "eod_id": EOD}
    with pytest.raises(IndexError, match="oversamples"):
        peer.datasets(blend, tmp_path / "theirs", **options)
    with pytest.raises(DataError, match="draws more samples from"):
        data.gpt_datasets(blend, **options)
