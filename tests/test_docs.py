"""Keeps the manual true: its commands run, its links lead somewhere, and its reference matches the code.

The `muster` lines of every ```sh block are run, on test hosts with Slurm and Docker. A command that needs the reader's
own libraries or models goes in a ```bash or ```console block, which is not run. The tutorial runs with its own script,
and must print what it shows.
"""

import re
import shlex
import socket
import sys

import pytest

from tests.support.clusters import IMAGE, Login
from tests.support.harness import ROOT, wait_until
from tests.support.hosts import Rig

DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
HOSTS = "abcd"

TRAIN = """
    import os, time, muster
    while os.path.exists("long") and not muster.should_stop():
        time.sleep(0.05)
"""
# What the docs take the reader to have, and what stands in for it here.
STAND_INS = {
    "--image pytorch/pytorch": shlex.join([*IMAGE, "--mount=/bin/bash:/bin/bash:ro"]),
    "--mount /data:": "--mount /mnt/local:",
    "--tokenizer openai-community/gpt2": "--tokenizer tokenizer.json",
    "--tokenizer-model openai-community/gpt2": "--tokenizer-model tokenizer.json",
    "--tokenizer gpt2": "--tokenizer tokenizer.json",
    "/shared/": "",
    "pretrain_gpt.py ...": "train.py",
}


def page_name(page):
    return page.name


def commands(page):
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text())
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("muster ")]


@pytest.fixture(scope="module")
def cluster(needs_slurm, needs_docker):
    with Rig(len(HOSTS)) as rig:
        names = "".join(f"10.77.0.{number} {name}\n" for number, name in enumerate(HOSTS, 1))
        for number in range(1, len(HOSTS) + 1):
            rig.shell(f"n{number}", f"printf '{names}' >>/etc/hosts")
        yield rig.start_slurm().start_docker("n1", "n2")


@pytest.fixture
def reader(ws, cluster):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"<|endoftext|>": 0, "word": 1}, "word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    ws.write("tokenizer.json", tokenizer.to_str())
    for name in ("web/a.jsonl", "web.jsonl"):
        ws.write(name, '{"text": "word word"}\n' * 10)
    ws.write("train.py", TRAIN)
    ws.write("task.yaml", "run: echo trained")
    ws.write("hosts", "a slots=2\nb slots=2\n")
    ws.env |= {"MUSTER_CACHE": str(ws.home / "cache"), "XDG_CACHE_HOME": str(ws.home / "cache")}
    login = Login(ws, cluster)
    yield login
    login.leave()


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page != TUTORIAL], ids=page_name)
def test_a_pages_commands_run_in_order(ws, reader, page):
    for line in commands(page):
        for theirs, ours in STAND_INS.items():
            line = line.replace(theirs, ours)
        if "--detach" in line:
            ws.write("long", "")
        if "--on sky" in line:  # as far as they can go without SkyPilot
            assert "needs SkyPilot" in reader.run("sh", "-c", line, code=2).stderr
            continue
        if "--rdzv" in line:
            line = line.replace("--rdzv-backend", "--rdzv-conf last_call_timeout=1 --rdzv-backend")
        nodes = range(2 if re.search("RANK|--rdzv", line) else 1)
        started = [ws.start(*reader.rig.on(f"n{n + 1}"), "sh", "-c", line, env={"RANK": str(n)}) for n in nodes]
        for process in started:
            said = process.communicate(timeout=100)[1]
            assert process.returncode == 0, f"{line}\n{said}"
        if line.startswith("muster stop"):
            (ws.path / "long").unlink(missing_ok=True)
    wait_until(lambda: not ws.processes())


def steady(output):
    """Return the output without what differs from one run, machine or version of torch to the next."""
    output = re.sub(rf"(?<=[ :])(node-a|{re.escape(socket.gethostname().partition('.')[0])})\b", "HOST", output)
    output = re.sub(r"\d{4}-\d{4}-train(\+\d+)?", "RUN", output)
    output = re.sub(r"\b(\d+m)?[\d.]+s\b", "TIME", output)
    return re.sub(r"(torch/\S+\.py:|#)\d+", r"\1N", output)


def assert_prints(result, shown):
    """Compare a command's output with the page's, in which `...` stands for any lines of stderr.

    The two streams are compared apart, since nothing fixes the order between them.
    """
    stdout, lines = result.stdout.splitlines(), shown.splitlines()
    assert [line for line in lines if line in stdout] == stdout, f"{result.args} printed:\n{result.stdout}"
    lines = [line for line in lines if line not in stdout]
    pattern = "".join(r"(?:.*\n)*" if line == "..." else re.escape(steady(line)) + r"\n" for line in lines)
    assert re.fullmatch(pattern, steady(result.stderr)), f"The page shows:\n{shown}\nbut stderr was:\n{result.stderr}"


@pytest.mark.integration
def test_the_tutorial_prints_what_it_shows(ws):
    page = TUTORIAL.read_text()
    (script,) = re.findall(r"(?ms)^```python\n(.*?)^```", page)
    ws.write("train.py", script)
    steps = re.findall(r"(?m)^```sh\n(.*)\n```\n(?:```text\n((?s:.*?))^```)?", page)
    assert [command for command, _ in steps] == commands(TUTORIAL)
    for command, shown in steps:
        result = ws.run(*shlex.split(command), env={"CUDA_VISIBLE_DEVICES": ""})
        assert result.returncode == (1 if "job failed" in shown else 0), result.stderr
        if shown:
            assert_prints(result, shown)
    wait_until(lambda: not ws.processes())


def test_the_reference_matches_the_code(ws):
    result = ws.run(sys.executable, ROOT / "scripts/generate_reference.py", "--check")
    assert result.returncode == 0, result.stderr


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize(
    ("contents", "entry"), [("README.md", "(docs/{})"), ("docs/index.md", "({})"), ("mkdocs.yml", " {}\n")]
)
def test_every_page_is_listed(contents, entry):
    text = (ROOT / contents).read_text()
    others = [page.relative_to(DOCS) for page in MANUAL if page != ROOT / contents]
    assert [str(page) for page in others if entry.format(page) not in text] == []


def test_the_architecture_page_lists_every_folder():
    architecture = (DOCS / "reference/architecture.md").read_text()
    package = ROOT / "src" / "muster"
    folders = {str(path.parent.relative_to(package)) for path in package.glob("*/**/__init__.py")}
    assert set(re.findall(r"`(?!src/|tests/)([a-z_/]+)/`", architecture)) == folders
