"""Every faster or smaller way to encode gives the ids that the tokenizer's own library gives for the whole text."""

import json
import random
import unicodedata

import numpy as np
import pytest
import sentencepiece
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from muster.data.tokenizers import encoders, fastokens, long_texts, spec, word_cache
from tests.data.corpora import from_hub

AWKWARD = [
    *" \t\n\r\v\f\0\x1c\x7f\x85\xa0\u1680\u180e\u2003\u2028\u3000\u200b\u200d\ufeff\ufffd",
    *"\u0301\u0308\u0600\u0d4e\u0903\ufe0f\u1100\u1161\u11a8\uff9e\xa8\xb4▁",
    *"éßİΣςﬁ½²٣Ⅷ１中文。あ😀🇩🇪'\u2019.,-_<>#0123456789",
    *["\r\n", "  ", "\n\n", " \n ", "'s", "'ll", "12345", "a" * 40],
    *["</s>", "<unk>", "<mask>", "[SEP]", "<|endoftext|>"],
]
WORDS = ["the", "The", "light", "houses", "don't", "naïve", "x", "HTTPServer", "слово", " ", " ", " ", " ", " "]
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SMOLLM2, T5, BERT = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "google-bert/bert-base-uncased"


def awkward_texts(seed, count, longest):
    chance = random.Random(seed)
    pools = [WORDS * chance.choice([0, 1, 8]) + chance.sample(AWKWARD, chance.choice([3, 30])) for _ in range(count)]
    return ["".join(chance.choices(pool, k=chance.randrange(longest))) for pool in pools]


def trained(pre_tokenizer, normalizer=None, unigram=False, added=()):
    tokenizer = tokenizers.Tokenizer(models.Unigram() if unigram else models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    options = {"vocab_size": 900, "special_tokens": ["<unk>", "</s>"], "show_progress": False}
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    trainer = trainers.UnigramTrainer(unk_token="<unk>", **options) if unigram else bpe
    tokenizer.train_from_iterator(awkward_texts(0, 100, 100), trainer)
    tokenizer.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True, rstrip=True), *added])
    return tokenizer


def in_order(*steps):
    return pre_tokenizers.Sequence(list(steps))


LOCAL = {
    "like GPT-2": lambda: trained(pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "like Llama 3": lambda: trained(
        in_order(
            pre_tokenizers.Split(tokenizers.Regex(LLAMA3), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ),
        normalizers.NFC(),
    ),
    "like Llama 2": lambda: trained(
        None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "like Mistral": lambda: trained(pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "like SmolLM2": lambda: trained(
        in_order(pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False))
    ),
    "like T5": lambda: trained(
        in_order(pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()), normalizers.NFKC(), unigram=True
    ),
}


def real(*names):
    return [pytest.param(name, marks=pytest.mark.integration) for name in names]


def find(name):
    return spec.find(LOCAL[name]() if name in LOCAL else from_hub(name))


def rows(encoded):
    ids, lengths = encoded
    return [row.tolist() for row in np.split(ids, np.cumsum(lengths)[:-1])]


def unchecked(fast, texts):
    """Without the comparison that `FastEncoder.encode` makes, which would hide a difference by giving up."""
    ids, offsets = fast._unchecked(texts)
    return rows((ids, np.diff(offsets)))


@pytest.fixture
def small_pieces(monkeypatch):
    for name, value in {"LONG": 200, "_PIECE": 150, "_CONTEXT": 64}.items():
        monkeypatch.setattr(long_texts, name, value)


def check_cutting(encoder, monkeypatch):
    texts = awkward_texts(1, 100, 1200)
    whole, lengths, encode = rows(encoder.encode_uncut(texts)), [], encoder.encode_uncut
    monkeypatch.setattr(encoder, "encode_uncut", lambda batch: lengths.extend(map(len, batch)) or encode(batch))
    assert rows(encoder.encode(texts)) == whole
    assert sum(length > 1000 for length in lengths) < sum(len(text) > 1000 for text in texts) / 2


@pytest.mark.parametrize("name", [*LOCAL, *real("openai-community/gpt2", SMOLLM2, T5, BERT)])
def test_a_text_in_pieces(name, small_pieces, monkeypatch):
    check_cutting(encoders.load(find(name), 1), monkeypatch)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_only_sentencepieces_bpe_is_cut(kind, tmp_path, small_pieces, monkeypatch):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(awkward_texts(0, 100, 100)),
        model_prefix=tmp_path / "m",
        model_type=kind,
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    encoder = encoders.load(spec.find(tmp_path / "m.model"), 1)
    assert bool(encoder.cuts) == (kind == "bpe")
    if encoder.cuts:
        check_cutting(encoder, monkeypatch)


@pytest.mark.parametrize("name", ["like T5", *real(T5, BERT)])
def test_the_word_cache(name, monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 3000)
    exact, fast = fastokens.load(find(name), 1)
    assert isinstance(fast._backend, word_cache.WordCache)
    for seed in range(6):
        texts = [text if seed % 2 else text.replace("</s>", "") for text in awkward_texts(seed, 500, 30)]
        assert unchecked(fast, texts) == rows(exact.encode(texts))


def test_no_word_cache_where_ids_depend_on_more_than_a_word():
    split = pre_tokenizers.WhitespaceSplit()
    for tokenizer in [
        trained(pre_tokenizers.Metaspace()),
        trained(in_order(split, pre_tokenizers.Metaspace(prepend_scheme="first"))),
        trained(split, normalizers.Replace("a b", "c")),
        trained(split, added=["two words"]),
    ]:
        assert word_cache.for_encoder(encoders.load(spec.find(tokenizer), 1)) is None


def in_one_pass(found):
    definition = fastokens._definition(found)
    assert json.loads(definition)["pre_tokenizer"]["pretokenizers"][0]["type"] == "Split"
    return definition


def test_digits_in_one_pass_give_the_same_words():
    found = find("like SmolLM2")
    theirs, ours = (tokenizers.Tokenizer.from_str(each) for each in (found.definition(), in_one_pass(found)))
    for text in awkward_texts(2, 3000, 30):
        assert ours.pre_tokenizer.pre_tokenize_str(text) == theirs.pre_tokenizer.pre_tokenize_str(text)


@pytest.mark.parametrize("name", ["like SmolLM2", "like Llama 3", *real(SMOLLM2, "openai-community/gpt2")])
def test_fastokens(name):
    pytest.importorskip("fastokens")
    exact, fast = fastokens.load(find(name), 1)
    texts = [*awkward_texts(3, 3000, 30), "a byte that SmolLM2 lacks: \x04"]
    assert unchecked(fast, texts) == rows(exact.encode(texts))


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM2, T5])
def test_every_character(name):
    exact, fast = fastokens.load(find(name), 1)
    # The planes that are left out are empty, or for private use.
    characters = list(map(chr, [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]))
    for start in range(0, len(characters), 50_000):
        some = characters[start : start + 50_000]
        texts = [f"a  {each}'s {each}1{each} b" for each in some]
        for each, ours, theirs in zip(some, unchecked(fast, texts), rows(exact.encode(texts)), strict=True):
            if ours != theirs:  # the libraries may follow different versions of Unicode
                assert name == SMOLLM2 and unicodedata.category(each) == "Cn"
                with pytest.raises(fastokens.Disagreement):
                    fast.encode([each])
