"""Inputs, tokenizers and stand-ins that the tests of preparing share."""

import functools
import gzip
import json
import random
import warnings
from pathlib import Path

import pytest
import tokenizers

from muster import data
from muster.data.tokenizers import spec
from tests.support.harness import wait_until

GPT2 = "openai-community/gpt2"
EOD = "<|endoftext|>"
_PROSE = "the light of a prism falls upon paper, and 1704 colours appear. café naïve 光 rays bend more or less"

# Takes the place of fastokens in workers. It notes each part that it is given, waits at a part that says GATE until
# there is a file `go`, and gives a wrong id for each text of which $LIE is true.
_FASTOKENS = """
import os, time
import numpy as np, tokenizers

class Tokenizer:
    @classmethod
    def from_json_str(cls, text):
        self = cls()
        self.real = tokenizers.Tokenizer.from_str(text)
        return self

    def encode_batch_flat(self, texts):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        if any("GATE" in text for text in texts):
            with open("gated", "a") as gated:
                gated.write(f"{os.getpid()} {os.getppid()}\\n")
            while not os.path.exists(os.environ.get("GO", "go")):
                time.sleep(0.02)
        rows = [each.ids for each in self.real.encode_batch_fast(texts)]
        lie = eval("lambda text: " + os.environ.get("LIE", "False"))
        rows = [[row[0] ^ 1, *row[1:]] if lie(text) else row for row, text in zip(rows, texts)]
        with open("encoded", "a") as log:
            log.write(f"{os.environ.get('RANK', 0)} {texts[0].split()[0]}\\n")
        offsets = np.cumsum([0, *map(len, rows)])
        return np.concatenate(rows).astype("<u4").tobytes(), offsets.astype("<u8").tobytes()
"""


def texts(count, words=12):
    chance = random.Random(count)
    return [" ".join([str(number), *chance.choices(_PROSE.split(), k=words)]) for number in range(count)]


@functools.cache
def long_texts(*gates):
    """Enough for fastokens to be used, in five parts. `gates` are shares of the way through."""
    rows = texts(600, words=380)
    for share in gates:
        rows[int(share * len(rows))] += " GATE"
    return rows


def jsonl(path, rows):
    content = "".join(json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in rows).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content, 0) if path.suffix == ".gz" else content)  # stored, so as large as the text
    return path


@functools.cache
def _definition(size):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[EOD], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts(100), trainer)
    return tokenizer.to_str()


def tiny(size=330):
    """A byte-level BPE whose EOD is 0."""
    return tokenizers.Tokenizer.from_str(_definition(size))


def saved(path, tokenizer=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    (tokenizer or tiny()).save(str(path))
    return path


def expected(rows):
    return [[*each.ids, 0] for each in tiny().encode_batch_fast(rows)]


def ids(corpus):
    return [sequence.tolist() for sequence in data.open(corpus)]


def pair(prefix):
    return [Path(f"{prefix}.{kind}").read_bytes() for kind in ("bin", "idx")]


def from_hub(name):
    """The hub's client keeps what it downloads, so tests share that whatever their own cache is."""
    try:
        spec.find(name)
    except data.DataError:
        pytest.skip("needs the model hub")
    return name


def megatron():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it lists the GPU libraries that it lacks
        return pytest.importorskip("megatron.core.datasets.indexed_dataset")


class Site:
    """A workspace with a cache, a tokenizer, and the stand-in for fastokens."""

    def __init__(self, ws):
        self.ws, self.path, self.cache = ws, ws.path, ws.path.parent / "cache"
        self.out = ws.path / "out" / "web_text_document"
        self.tokenizer = saved(ws.path / "tiny" / "tokenizer.json")
        ws.write("shims/fastokens.py", _FASTOKENS)
        ws.env |= {"MUSTER_CACHE": str(self.cache), "PYTHONPATH": str(ws.path / "shims")}

    def command(self, *args, cached=False):
        output = () if cached else ("--output-prefix", "out/web")
        return ["data", "prepare", *args, "--tokenizer", "tiny", "--append-eod", *output]

    def prepare(self, *args, cached=False, **options):
        return self.ws.muster(*self.command(*args, cached=cached), **options)

    def start(self, *args, cached=False, **options):
        return self.ws.start("muster", *self.command(*args, cached=cached), **options)

    def at_startup(self, code):
        self.ws.write("shims/sitecustomize.py", code)

    def lines(self, name):
        path = self.path / name
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def saved_shards(self):
        return list(self.path.parent.rglob("[0-9]*.npz"))

    def wait_at_gate(self, saved=0):
        """The ids of the first worker there, and of the process that started it."""
        wait_until(lambda: self.lines("gated") and len(self.saved_shards()) >= saved)
        return map(int, self.lines("gated")[0])

    def open_gate(self):
        self.ws.write("go", "")

    def wait_for_no_process(self):
        wait_until(lambda: not self.ws.processes())


def finish(process, code=0):
    stdout, stderr = process.communicate(timeout=100)
    assert process.returncode == code, stderr
    assert "Traceback" not in stderr
    return stdout.strip(), stderr
