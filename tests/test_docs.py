"""Runs the commands that the docs show, on test hosts with Slurm and Docker."""

import re
import shlex

import pytest

from tests.support.clusters import IMAGE, Login
from tests.support.harness import ROOT, wait_until
from tests.support.hosts import Rig

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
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
    "--tokenizer gpt2": "--tokenizer tokenizer.json",
    "/shared/": "",
    "pretrain_gpt.py ...": "train.py",
}


def commands(page):
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text())
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    # The recipes' commands download models and train them; tests/recipes runs their flags on small ones.
    return [line for line in lines if line.startswith("muster ") and not re.search("muster.recipes|examples/", line)]


@pytest.fixture(scope="module")
def cluster():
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


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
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


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page_and_the_architecture_every_folder():
    readme, architecture = PAGES[0].read_text(), (ROOT / "docs/reference/architecture.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
    package = ROOT / "src" / "muster"
    folders = {str(path.parent.relative_to(package)) for path in package.glob("*/**/__init__.py")}
    assert set(re.findall(r"`([a-z/]+)/`", architecture)) - {"src/muster", "tests/support/rig"} == folders
