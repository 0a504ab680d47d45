"""Both sides of preflight's import check, on real code: it refuses nothing healthy, and it refuses what is missing.

    python benchmarks/preflight.py [--folder FOLDER] [--cases N] [--seed N]

It builds an environment that has this one's packages, and namespace packages and editable installs besides. Programs
are drawn evenly from its packages: modules run with -m, and files with a `__main__` guard, copied out and run as
scripts. Each is checked as it is, and a refusal is false if the program then really imports. Each that passed is
checked again with one of its own top-level third-party imports hidden. Real imports run with no network (`unshare`).
"""

import argparse
import ast
import collections
import contextlib
import gc
import importlib.util
import json
import os
import random
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from muster.rank.analysis.findings import scan

INSTALLED = """
    azure-core==1.32.0 blinker==1.9.0 certifi==2024.12.14 charset-normalizer==3.4.1 Deprecated==1.2.15
    googleapis-common-protos==1.66.0 importlib-metadata==8.5.0 itsdangerous==2.2.0 jaraco.context==6.0.1
    backports.tarfile==1.2.0 jaraco.functools==4.1.0 lightning-utilities==0.11.9 more-itertools==10.5.0
    opentelemetry-api==1.29.0 opentelemetry-semantic-conventions==0.50b0 protobuf==5.29.2 python-dateutil==2.9.0.post0
    six==1.17.0 urllib3==2.3.0 Werkzeug==3.1.3 wrapt==1.17.0 zipp==3.21.0 zope.interface==7.2
""".split()  # noqa: SIM905
# setuptools makes a `src` layout editable with a path entry, and a flat one with an import hook.
EDITABLE = {
    "flask==3.1.0": "src",
    "opentelemetry-sdk==1.29.0": "src",
    "torchmetrics==1.6.1": "src",
    "requests==2.32.3": ".",
    "tensorboardX==2.6.2.2": ".",
}
PROJECT = """
[project]
name = "{name}"
version = "0"
[tool.setuptools.packages.find]
where = ["{layout}"]
"""
HIDDEN = "BENCHMARK_HIDDEN_MODULE"
HIDER = f"""
import os, sys

class Without:
    def __init__(self, finder, hidden):
        self.finder, self.hidden = finder, hidden
    def find_spec(self, name, *rest):
        return None if name == self.hidden else self.finder.find_spec(name, *rest)
    def __getattr__(self, name):
        return getattr(self.finder, name)

def hide(name):
    sys.meta_path[:] = [Without(finder, name) for finder in sys.meta_path]
    sys.modules.pop(name, None)

if {HIDDEN!r} in os.environ:
    hide(os.environ[{HIDDEN!r}])
"""
LARGE = ("transformers.trainer", "torch.distributed.run", "deepspeed.launcher.runner", "torchmetrics.text.bleu")


class Case(NamedTuple):
    group: str
    kind: str
    target: str
    file: Path
    hidden: str = ""

    @property
    def words(self) -> list[str]:
        return ["-m", self.target] if self.kind == "module" else [self.target]


class Result(NamedTuple):
    findings: list[dict[str, str]]
    parsed: list[str]

    @property
    def refusals(self) -> list[str]:
        return [finding["text"] for finding in self.findings if finding["severity"] != "warning"]


def build_environment(folder: Path) -> None:
    venv.create(folder / "env", symlinks=True)
    packages = next(folder.glob("env/lib/*/site-packages"))
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    (packages / "_hider.py").write_text(HIDER)
    (packages / "zz_hider.pth").write_text("import _hider\n")
    pip = [str(folder / "env/bin/python"), "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    pip += ["--disable-pip-version-check", "--root-user-action=ignore", "--ignore-installed"]
    subprocess.run([*pip, *INSTALLED], check=True)
    for requirement, layout in EDITABLE.items():
        checkout = folder / "checkouts" / (name := requirement.partition("=")[0])
        subprocess.run([*pip, "--target", str(checkout / layout), requirement], check=True)
        for extra in [*(checkout / layout).glob("*.dist-info"), *(checkout / layout).glob("bin")]:
            shutil.rmtree(extra)
        (checkout / "pyproject.toml").write_text(PROJECT.format(name=name, layout=layout))
        subprocess.run([*pip, "--no-build-isolation", "--editable", str(checkout)], check=True)
    (folder / "built").touch()


def modules_by_package(folder: Path) -> dict[tuple[str, str], list[tuple[str, Path]]]:
    roots = {Path(entry): False for entry in sys.path if entry.endswith("site-packages")}
    roots |= {folder / "checkouts" / pin.partition("=")[0] / layout: True for pin, layout in EDITABLE.items()}
    found = collections.defaultdict(list)
    for root, editable in roots.items():
        for file in sorted(root.glob("*/**/*.py")):
            parts = file.relative_to(root).with_suffix("").parts
            # A source file beside its compiled form is never run, and -m cannot run the compiled one.
            compiled = file.with_suffix(sysconfig.get_config_var("EXT_SUFFIX")).exists()
            if all(map(str.isidentifier, parts)) and parts[-1] != "__init__" and not compiled:
                regular = (root / parts[0] / "__init__.py").exists()
                group = "editable" if editable else "installed" if regular else "namespace"
                found[group, parts[0]].append((".".join(parts), file))
    return found


def third_party_imports(file: Path, own_package: str) -> list[str]:
    """Read here, and not by the checker, so that what it overlooks counts against it."""
    source, ignored = file.read_text(errors="replace"), sys.stdlib_module_names | {own_package}
    if ignored.issuperset(re.findall(r"^(?:import|from) (\w+)", source, re.M)):  # parsing them all takes minutes
        return []
    names = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            names |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module.partition(".")[0])
    return sorted(filter(importlib.util.find_spec, names - ignored - {"__main__"}))


def programs(folder: Path, files: list[tuple[str, Path]], group: str) -> Iterator[tuple[Case, list[str]]]:
    for name, file in files:
        source = file.read_bytes()
        try:
            if b"\nif __name__ == " in source and b"\nfrom ." not in source:
                copy = folder / "scripts" / name / "train.py"
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(source)
                yield Case("script", "script", str(copy), file), third_party_imports(file, "")
            else:
                yield Case(group, "module", name, file), third_party_imports(file, name.partition(".")[0])
        except SyntaxError:
            yield Case(group, "module", name, file), []


def draw(folder: Path, count: int, rng: random.Random) -> Iterator[tuple[Case, list[str]]]:
    """One from each package in turn, until `count` have an import to hide, and a fifth as many have none."""
    queues = [
        programs(folder, rng.sample(files, len(files)), group)
        for (group, _), files in sorted(modules_by_package(folder).items())
    ]
    drawn: collections.Counter[bool] = collections.Counter()
    while queues and drawn[True] < count:
        for queue in list(queues):
            for case, hideable in queue:
                if hideable or drawn[False] < count // 5:
                    drawn[bool(hideable)] += 1
                    yield case, hideable
                    break
            else:
                queues.remove(queue)


class Trees:
    """Syntax trees that a package's programs share. Parsed once here, they spare every forked check the work."""

    def __init__(self) -> None:
        self.parsed: list[str] = []
        self._trees: dict[str, ast.Module] = {}
        self._seen: set[str] = set()
        self._parse = ast.parse

    def parse(self, source: bytes, file: str) -> ast.Module:
        self.parsed.append(file)
        return self._trees.get(file) or self._parse(source, file)

    def learn(self, files: list[str]) -> None:
        for file in self._seen.intersection(files) - self._trees.keys():
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                self._trees[file] = self._parse(Path(file).read_bytes(), file)
        self._seen.update(files)


def check(case: Case, trees: Trees) -> Result:
    """Scan in a child, since the checker edits `sys.path`."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            vars(ast)["parse"] = trees.parse
            sys.modules["_hider"].hide(case.hidden)
            order = {"kind": case.kind, "target": case.target, "outline": "", "late_flags": [], "compare": False}
            findings = scan({**order, "check": True, "thorough": False})["findings"]
            os.write(writing, json.dumps([findings, trees.parsed]).encode())
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    result = Result(*json.loads(answer))
    trees.learn(result.parsed)
    return result


def really_imports(case: Case) -> bool:
    run = "runpy.run_path(target)" if case.kind == "script" else "importlib.import_module(target)"
    code = f"import importlib, runpy, sys; target = sys.argv.pop(); {run}"
    argv = ["unshare", "--net", "--map-root-user", sys.executable, "-c", code, case.target]
    result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    if result.stderr.startswith("unshare:"):
        sys.exit(result.stderr)
    return result.returncode == 0


def muster(*words: str, hidden: str = "") -> tuple[subprocess.CompletedProcess[str], float]:
    began = time.perf_counter()
    env = os.environ | {"MUSTER_HOME": os.path.abspath("home"), HIDDEN: hidden}
    argv = [sys.executable, "-m", "muster", words[0], "--python", sys.executable, *words[1:]]
    result = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    return result, time.perf_counter() - began


def measure(folder: Path, options: Any) -> bool:
    rng = random.Random(options.seed)
    table: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    results: dict[Case, Result] = {}
    gc.disable()
    package, trees = "", Trees()
    drawn = sorted(draw(folder, options.cases, rng), key=lambda each: each[0].target)
    part, parts = options.part
    for case, hideable in drawn[len(drawn) * (part - 1) // parts : len(drawn) * part // parts]:
        if package != (package := case.target.partition(".")[0]):
            trees = Trees()
        row = table[case.group]
        results[case] = result = check(case, trees)
        row["programs"] += 1
        if result.refusals:
            row["refused"] += 1
            if really_imports(case):
                row["falsely"] += 1
                print(f"FALSE REFUSAL {case.file}: {result.refusals[0]}")
        elif hideable:
            case = case._replace(hidden=random.Random(f"{options.seed} {case.file.name}").choice(hideable))
            results[case] = result = check(case, trees)
            text = f"no module named '{case.hidden}'"
            caught = any(refusal.startswith(text) for refusal in result.refusals)
            told = next((finding for finding in result.findings if f"'{case.hidden}'" in finding["text"]), {})
            row.update(hidden=1, caught=caught, warned=bool(told) and not caught)
            if not caught:
                print(f"missed {case.hidden} in {case.target}: {told.get('evidence')}")

    table["all"] = total = sum(table.values(), collections.Counter())
    columns = ("programs", "refused", "falsely", "hidden", "caught", "warned")
    print(f"\n{'':10}", *(f"{column:>9}" for column in columns), f"{'caught %':>9}")
    for group, row in table.items():
        share = row["caught"] / max(row["hidden"], 1)
        print(f"{group:10}", *(f"{row[column]:9}" for column in columns), f"{share:9.1%}")

    sample = rng.sample(list(results), options.sample)
    agreed = sum(
        bool(muster("check", *case.words, hidden=case.hidden)[0].returncode) == bool(results[case].refusals)
        for case in sample
    )
    print(f"`muster check` agrees on {agreed} of {len(sample)}")
    return not total["falsely"] and agreed == len(sample)


def time_launches() -> None:
    """With -m there is the most code to read, which is preflight's worst case."""
    print(f"\n{'seconds, best of 3':32} {'check':>8} {'run':>8} {'--no-check':>11}")
    for module in filter(lambda name: importlib.util.find_spec(name.partition(".")[0]), LARGE):
        commands = (["check"], ["run"], ["run", "--no-check"])
        rounds = [[muster(*command, "-m", module, "--version")[1] for command in commands] for _ in range(3)]
        alone, checked, unchecked = map(min, zip(*rounds, strict=True))
        print(f"-m {module:29} {alone:8.2f} {checked:8.2f} {unchecked:11.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="keep the environment here, for the next run")
    parser.add_argument("--cases", type=int, default=540, help="programs with an import to hide")
    parser.add_argument("--sample", type=int, default=20, help="checks to repeat through `muster check`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", type=int, nargs=2, default=(1, 1), metavar=("K", "N"), help="the Kth of N parts")
    parser.add_argument("--only", choices=["accuracy", "time"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        if "_hider" not in sys.modules:
            if not (folder / "built").exists():
                build_environment(folder)
            return subprocess.call([folder / "env/bin/python", __file__, *sys.argv[1:], "--folder", folder])
        warnings.simplefilter("ignore")
        del sys.path[0]
        os.chdir(scratch)
        met = options.only == "time" or measure(folder, options)
        if options.only != "accuracy":
            time_launches()
        return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
