"""Reading a corpus from a URL. The server is on the loopback address; `test_s3.py` has a real object store."""

import collections
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster import data
from muster.data.corpus import manifest
from muster.data.corpus.writer import DocumentBlock, Writer
from muster.data.datasets.megatron import windows
from muster.data.datasets.megatron.indices import Order
from muster.data.remote import block_cache, errors, tokens

pytestmark = pytest.mark.integration

SEQ_LEN, WINDOW = 2048, 1 << 17


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """A corpus of 10 MiB, which is ten times the cache."""
    folder, random = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0)
    lengths = random.integers(0, 2000, 5250)
    with Writer(f"{folder}/web", np.dtype("<u2"), folder) as writer:
        writer.add(
            DocumentBlock(random.integers(0, 50_000, lengths.sum()), lengths, np.ones_like(lengths), lengths[:0])
        )
        writer.finish({})
        writer.publish()
    return f"{folder}/web"


@pytest.fixture
def url(server, local, monkeypatch):
    monkeypatch.setenv("MUSTER_STREAM_CACHE", "1M")
    for suffix in (".bin", ".idx", manifest.SUFFIX):
        server.pages[f"/web{suffix}"] = Path(local + suffix).read_bytes()
    server.fetched = collections.Counter()
    server.on_range = lambda path, start, stop: server.fetched.update(range(start >> 16, ((stop - 1) >> 16) + 1))
    server.has_etags = True
    return f"{server.url}/web"


def batches(blend, count=None, workers=0, **options):
    (train, _, _) = data.gpt_datasets(blend, seq_len=SEQ_LEN, **options)
    loader = data.Loader(train, 32, shuffle=False, workers=workers)
    return np.concatenate([batch["tokens"] for batch, _ in zip(loader, range(count or len(loader)), strict=False)])


def test_opening_fetches_no_tokens_and_sequences_equal_the_local_ones(server, url, local):
    remote, near = data.open(f"{url}.idx"), data.open(local)
    assert not server.fetched
    assert remote.fingerprint == near.fingerprint
    copy = pickle.loads(pickle.dumps(remote))
    assert all((copy[index] == near[index]).all() for index in (0, 77, 3000, -1))
    assert (remote.tokens[100_000:2_000_000] == near.tokens[100_000:2_000_000]).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_megatrons_order_gives_the_same_samples_through_a_small_cache(url, local, workers, capsys):
    blend, options = ["1", url, "2", local], {"num_samples": (500,), "workers": workers}
    assert (batches(blend, 3, **options) == batches(["1", local, "2", local], 3, **options)).all()
    assert "Raise MUSTER_STREAM_CACHE, or pass shuffle_window=174762" in capsys.readouterr().err


def test_a_windowed_order_is_read_through_a_tenth_of_its_size(server, url, local, cache_folder):
    assert (batches(url, shuffle_window=WINDOW) == batches(local, shuffle_window=WINDOW)).all()
    # Here a run is one block, and its last document ends in the next. Megatron's order fetches each block 30 times.
    assert sum(server.fetched.values()) < 3 * len(server.fetched)
    assert sum(path.stat().st_size for path in cache_folder.glob("blocks/*/*")) < 1.01 * (1 << 20)


def test_the_ranks_of_a_host_fetch_each_block_once(ws, server, url, cache_folder):
    reads = f"import muster.data as d; c = d.open({url!r}); [c[i] for i in range(0, len(c), 7)]"
    env = {"MUSTER_STREAM_CACHE": "20M", "MUSTER_CACHE": str(cache_folder), "no_proxy": "127.0.0.1"}
    ranks = [ws.start(sys.executable, "-c", reads, env=env) for _ in range(3)]
    assert [(rank.communicate()[1], rank.returncode) for rank in ranks] == [("", 0)] * 3
    assert set(server.fetched.values()) == {1}
    assert server.gets.count("/web.idx") == 1


def test_an_outage_is_waited_out_with_a_notice(server, url, local, monkeypatch, capsys):
    monkeypatch.setattr(errors, "_NOTICE_AFTER", 0.1)
    monkeypatch.setattr(errors, "_noticed_at", [-1e9])
    corpus, failures = data.open(url), iter([503, 500, 503])
    server.on_range = lambda *_: next(failures, None)
    assert (corpus[5] == data.open(local)[5]).all()
    said = capsys.readouterr().err
    assert "web.bin: the server answered 500; trying again for up to" in said
    assert "web.bin answers again" in said
    monkeypatch.setattr(tokens, "PATIENCE", 0.1)
    server.stop()
    with pytest.raises(data.DataError, match="Connection refused"):
        corpus[4000]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_an_object_that_changes_is_noticed(server, url, has_manifest):
    if not has_manifest:
        del server.pages["/web.manifest.json"]
    corpus = data.open(url)
    server.pages["/web.bin"] = server.pages["/web.bin"][::-1]
    with pytest.raises(data.DataError, match=r"web\.bin changed while it was being read"):
        corpus[2000]


def test_one_wrong_bit_is_noticed_when_its_block_is_read(server, url):
    damaged = bytearray(server.pages["/web.bin"])
    damaged[5_000_001] ^= 1
    server.pages["/web.bin"] = bytes(damaged)
    corpus = data.open(url)
    assert len(corpus.tokens[:1000]) == 1000
    with pytest.raises(data.DataError, match=r"web\.bin is damaged\n.*from byte 4,980,736"):
        corpus.tokens[2_500_000]


def test_a_manifest_without_block_checksums_still_serves(server, url, local):
    record = json.loads(server.pages["/web.manifest.json"])
    del record["files"]["bin"]["blocks"]
    server.pages["/web.manifest.json"] = json.dumps(record).encode()
    assert (data.open(url)[9] == data.open(local)[9]).all()
    server.pages["/web.bin"] = server.pages["/web.bin"][::-1]
    with pytest.raises(data.DataError, match="is not the file that was prepared"):
        data.open(url)


def test_what_cannot_be_streamed_says_why(server, url, monkeypatch):
    with pytest.raises(data.DataError, match=r"other\.idx: the server answered 404"):
        data.open(f"{server.url}/other")
    server.serves_ranges = False
    with pytest.raises(data.DataError, match="cannot send a part of a file"):
        data.open(url)[0]
    monkeypatch.setenv("MUSTER_STREAM_CACHE", "lots")
    with pytest.raises(data.DataError, match="MUSTER_STREAM_CACHE=lots is not a size"):
        data.open(url)


@pytest.mark.parametrize("text", ["1536M", "1.5G", "1.5 GiB", "1.5gb", str(3 << 29)])
def test_a_size_as_people_type_it(monkeypatch, text):
    monkeypatch.setenv("MUSTER_STREAM_CACHE", text)
    assert block_cache.chosen_size() == 3 << 29


@settings(max_examples=30)
@given(st.lists(st.integers(0, 40_000), min_size=3, max_size=60).filter(lambda each: sum(each[1:]) > 600), st.data())
def test_a_windowed_order_has_each_document_and_each_sample_once_an_epoch(lengths, draw):
    requested = draw.draw(st.none() | st.integers(1, sum(lengths) // 100))
    order, total = Order(1, len(lengths), 512, 1, 7, requested, True, windows.LEAST_WINDOW), sum(lengths[1:])
    built = windows.build(order, np.array(lengths, np.int32), total)
    for epoch in built["document_index"].reshape(order.epochs(total), -1):
        assert sorted(epoch) == list(range(1, len(lengths)))
    assert sorted(built["shuffle_index"]) == list(range((order.epochs(total) * total - 1) // 512))
