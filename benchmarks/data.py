"""Muster's data layer beside its peers, on one machine. Run it on an idle one.

    python benchmarks/data.py CORPUS.jsonl [--megatron CHECKOUT] [--peers FOLDER] [--times 10] [--only gpt2,reopen]

FOLDER holds what only peers need: pip install --no-deps --target FOLDER datatrove humanize loguru orjson six triton
Tokenizing is timed as a whole command, with the tokenizer on disk and an empty cache. The sides take turns, round
after round, and the table gives medians. Memory is the peak of the resident sizes of a command's processes, summed.
"""

import argparse
import contextlib
import filecmp
import importlib.machinery
import itertools
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import data_orderings
import psutil

from muster import data
from muster.data.tokenizers import spec

HERE = Path(__file__).parent
WORKERS = str(len(os.sched_getaffinity(0)))
MODELS = {"gpt2": "openai-community/gpt2", "t5": "google-t5/t5-small", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
ROWS = (*MODELS, "sentencepiece", "files", "document", "peak", "reopen", "orderings", "memory")

REOPEN = """
import sys, time
from muster.data import open, prepare
began = time.perf_counter()
open(sys.argv[2]) if sys.argv[1] == "open" else prepare(sys.argv[2], sys.argv[3])
print(time.perf_counter() - began)
"""


class Cost(NamedTuple):
    """What one command took. CPU seconds include its child processes."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU)"


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Bench:
    """The measurements, each of which prints rows of the table. They share a temporary directory."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        self.corpus = self.repeated(args.times)

    def repeated(self, times: int) -> Path:
        """Return a file that holds the corpus `times` times over."""
        path = self.args.corpus.absolute() if times == 1 else self.folder / f"times-{times}.jsonl"
        if not path.exists():
            with path.open("wb") as file:
                file.writelines(itertools.repeat(self.args.corpus.read_bytes(), times))
        return path

    def slice(self) -> Path:
        """Return a file with the first `--slice` megabytes of the corpus, for sentencepiece."""
        with self.args.corpus.open("rb") as file:
            (path := self.folder / "slice.jsonl").write_bytes(b"".join(file.readlines(self.args.slice * 10**6)))
        return path

    def tokenizer(self, name: str) -> str:
        """Return the local path of a tokenizer, training a small one for sentencepiece."""
        if name in MODELS:
            return os.path.dirname(spec.find(MODELS[name]).paths[0])
        import sentencepiece

        documents = (json.loads(line)["text"] for line in self.slice().read_bytes().splitlines()[:1000])
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for document in documents for line in document.splitlines()),
            model_prefix=self.folder / name,
            model_type="bpe",
            vocab_size=8000,
            hard_vocab_limit=False,
            minloglevel=2,
        )
        return f"{self.folder / name}.model"

    def commands(self, source: Path, tokenizer: str) -> dict[str, list[str]]:
        """Return each tool's arguments to Python. Each command writes into its working directory."""
        kind = "SentencePieceTokenizer" if tokenizer.endswith(".model") else "HuggingFaceTokenizer"
        flags = ["--input", str(source), "--tokenizer-type", kind, "--tokenizer-model", tokenizer]
        flags += ["--output-prefix", "out", "--append-eod", "--workers", WORKERS]
        commands = {"Muster": ["-m", "muster", "data", "prepare", *flags]}
        peers = {"datasets.map": "datasets", "datatrove": "datatrove"}
        if self.args.megatron:
            fast = ["--tokenizer-hf-use-fast"]
            commands["Megatron"] = [str(self.args.megatron.absolute() / "tools/preprocess_data.py"), *flags, *fast]
        else:
            peers["a loop through megatron-core's builder"] = "builder"
        if not importlib.machinery.PathFinder.find_spec("datatrove", [*sys.path, self.args.peers]):
            print("datatrove is not installed, and is left out", file=sys.stderr)
            del peers["datatrove"]
        for title, peer in peers.items() if kind == "HuggingFaceTokenizer" else ():
            commands[title] = [str(HERE.absolute() / "data_peers.py"), peer, str(source), tokenizer, ".", WORKERS]
        return {side: each for side, each in commands.items() if side in ("Muster", *(self.args.against or commands))}

    def run(self, side: str, command: list[str], *, watch: bool = False) -> Cost:
        """Run one tool, and return what it took.

        Memory is sampled only with `watch`, since sampling takes CPU time from a timed run.
        """
        shutil.rmtree(output := self.folder / side, ignore_errors=True)
        output.mkdir()
        env = self.env | {"MUSTER_CACHE": str(output / "cache"), "HF_HUB_OFFLINE": "1"}
        env |= {"PYTHONPATH": self.args.peers} if side != "Muster" and self.args.peers else {}
        sizes, ended = [0], threading.Event()

        def sample() -> None:
            while watch and not ended.wait(0.05):
                with contextlib.suppress(psutil.Error):
                    sizes.append(sum(each.memory_info().rss for each in psutil.Process().children(recursive=True)))

        threading.Thread(target=sample, daemon=True).start()
        began, cpu_before = time.perf_counter(), children_cpu_seconds()
        result = subprocess.run([sys.executable, *command], cwd=output, env=env, capture_output=True, text=True)
        ended.set()
        if result.returncode:
            raise SystemExit(f"{side} failed:\n{result.stderr[-2000:]}")
        return Cost(time.perf_counter() - began, children_cpu_seconds() - cpu_before, max(sizes))

    def prepare(self, name: str) -> None:
        """Time every tool on one tokenizer."""
        source = self.corpus if name in MODELS else self.slice()
        commands = self.commands(source, self.tokenizer(name))
        rounds = [{side: self.run(side, each) for side, each in commands.items()} for _ in range(self.args.runs)]
        peers = {side: statistics.median_low(each[side] for each in rounds) for side in commands}
        ours = peers.pop("Muster")
        title = f"prepare {source.stat().st_size / 1e6:.0f} MB, {name}"
        for side, pattern in {"Megatron": "out_text_document.bin", "datatrove": "*.ds"}.items():
            for tokens in (self.folder / side).glob(pattern):
                same = filecmp.cmp(tokens, self.folder / "Muster/out_text_document.bin", shallow=False)
                title += f", same tokens as {side}" if same else f", tokens differ from {side}'s"
        theirs = "; ".join(f"{side} {cost}" for side, cost in peers.items())
        row(title, str(ours), theirs, f"{min(peers.values()).seconds / ours.seconds:.1f}" if peers else "")

    def ours(self, source: Path, *, watch: bool = False) -> Cost:
        """Prepare an input with Muster and GPT-2's tokenizer."""
        return self.run("Muster", self.commands(source, self.tokenizer("gpt2"))["Muster"], watch=watch)

    def texts(self) -> list[str]:
        return [json.loads(line)["text"] for line in self.args.corpus.read_bytes().splitlines()]

    def files(self) -> None:
        """Time 20,000 files of one short row each, and the same rows in one file."""
        lines = [json.dumps({"text": text[:200]}) + "\n" for text in self.texts()[:20_000]]
        (one := self.folder / "one.jsonl").write_text("".join(lines))
        (many := self.folder / "many").mkdir()
        for number, line in enumerate(lines):
            (many / f"{number:05}.jsonl").write_text(line)
        for title, source in {"one file": one, "a file each": many}.items():
            cost = statistics.median_low(self.ours(source) for _ in range(self.args.runs))
            row(f"prepare {len(lines):,} rows in {title}", str(cost))

    def document(self) -> None:
        """Measure the peak memory for one document of 200 MB, made of the corpus's texts."""
        content = "\n".join(self.texts()).encode()
        text = (content * (200_000_000 // len(content) + 1))[:200_000_000].decode(errors="ignore")
        (source := self.folder / "document.jsonl").write_text(json.dumps({"text": text}, ensure_ascii=False), "utf-8")
        cost = self.ours(source, watch=True)
        row("peak memory, prepare one document of 200 MB", f"{cost.peak_bytes / 1e6:.0f} MB, in {cost}")

    def peak(self) -> None:
        """Measure Muster's peak memory on the corpus, and on ten times as much."""
        for source in map(self.repeated, (1, 10)):
            peak = self.ours(source, watch=True).peak_bytes
            row(f"peak memory, prepare {source.stat().st_size / 1e6:.0f} MB", f"{peak / 1e6:.0f} MB")

    def prepared(self) -> str:
        return data.prepare(self.corpus, self.tokenizer("gpt2")).prefix

    def reopen(self) -> None:
        """Time opening a corpus that is already prepared."""
        for call in (["open", self.prepared()], ["prepare", str(self.corpus), MODELS["gpt2"]]):
            command = [sys.executable, "-c", REOPEN, *call]
            times = [float(subprocess.check_output(command, env=self.env)) for _ in range(self.args.runs)]
            row(f"reopen through data.{call[0]}, after imports", f"{statistics.median(times) * 1000:.0f} ms")

    def orderings(self) -> None:
        """Time the index builders against megatron-core's."""
        prefix, runs = self.prepared(), self.args.runs
        print(data_orderings.sample_index(prefix, runs=runs), flush=True)
        print(data_orderings.blend_index(runs=runs), flush=True)
        for weights in data_orderings.MANY_WEIGHTS:
            print(data_orderings.blend_index(20_000_000, runs, weights), flush=True)
        print(data_orderings.items(prefix, runs=runs), flush=True)

    def memory(self) -> None:
        """Measure the memory of prompt data, if `--prompts` was given."""
        if not self.args.prompts:
            print("the memory of prompt data is left out: it needs --prompts", file=sys.stderr)
            return
        import data_memory

        print()
        data_memory.main([self.args.prompts, "--tokenizer", self.tokenizer("gpt2")])


def row(title: str, ours: str, peers: str = "", ratio: str = "") -> None:
    print(f"| {title} | {ours} | {peers} | {ratio} |", flush=True)


def main() -> None:
    """Print the rows that `--only` selects."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a text column")
    parser.add_argument("--megatron", type=Path, metavar="CHECKOUT", help="Megatron-LM at core_v0.16.1")
    parser.add_argument("--peers", type=os.path.abspath, metavar="FOLDER", default="", help="packages for the peers")
    parser.add_argument("--against", nargs="+", metavar="PEER", help="Megatron, datasets.map, datatrove or none (all)")
    parser.add_argument("--prompts", metavar="FILE", help="rows for benchmarks/data_memory.py")
    parser.add_argument("--times", type=int, default=1, help="repeat the corpus")
    parser.add_argument("--slice", type=int, default=20, metavar="MB", help="for sentencepiece")
    parser.add_argument("--only", default=",".join(ROWS), help="of %(default)s")
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - set(ROWS):
        parser.error(f"--only takes {', '.join(ROWS)}, not {', '.join(unknown)}")
    print("| Work | Muster | Peers | Best peer / Muster |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MUSTER_CACHE"] = os.path.join(folder, "cache")
        bench = Bench(args, Path(folder))
        for name in filter(args.only.split(",").__contains__, ROWS):
            getattr(bench, name)() if hasattr(bench, name) else bench.prepare(name)


if __name__ == "__main__":
    main()
