"""A hundred real hosts, and ten thousand simulated ranks."""

import itertools
import sys

import pytest

from benchmarks.hosts import simulate, simulated_peak
from muster.display import messages
from tests.support import steps
from tests.support.hosts import Rig, muster_on

pytestmark = pytest.mark.slow

NAMES = [f"n{number}" for number in range(1, 101)]
ENDINGS = ["success", "exception", "everywhere", "host-lost"]
LINEAR = 12  # the most that ten times the size may cost


@pytest.fixture(scope="module")
def hundred(needs_root):
    with Rig(len(NAMES)) as rig:
        yield rig


def assert_one_screen(text):
    assert sum(len(line) // 120 + 1 for line in text.splitlines()) <= 24, text


def run(ws, rig, code):
    result = muster_on(ws, rig, "run", "--hosts", ",".join(NAMES), "-n", "2", "train.py", code=code)
    assert_one_screen(result.stdout + result.stderr)
    assert rig.processes(*NAMES) == []
    return ws.why()["cause"]


def test_every_host_runs_its_ranks(ws, hundred):
    steps.script(ws, "mark(f'host{RANK}', os.uname().nodename)")
    run(ws, hundred, 0)
    assert [(ws.path / f"host{rank}").read_text() for rank in range(200)] == [name for name in NAMES for _ in "ab"]


def test_one_failure_among_them(ws, hundred):
    steps.script(ws, "ready()\nif RANK != 141:\n    idle()\nwait(*(f'ready{r}' for r in range(200)))\n1 / 0")
    cause = run(ws, hundred, 1)
    assert (cause["kind"], cause["ranks"], cause["hosts"]) == ("exception", [141], ["n71"])


def test_the_same_failure_on_all_of_them(ws, hundred):
    ws.write("train.py", "raise ValueError('everywhere')")
    assert run(ws, hundred, 1)["summary"] == "ValueError: everywhere"


def test_the_same_finding_on_all_of_them(ws, hundred):
    ws.write("train.py", "import absent_package")
    cause = run(ws, hundred, 1)
    assert (cause["kind"], cause["hosts"]) == ("check", NAMES)


@pytest.mark.parametrize(
    ("ending", "kind", "ranks"),
    [
        ("exception", "exception", range(9_999, 10_000)),
        ("everywhere", "exception", range(10_000)),
        ("host-lost", "host-lost", range(9_992, 10_000)),
    ],
)
def test_the_verdict_on_ten_thousand_ranks(ending, kind, ranks):
    verdict, _ = simulate(10_000, ending)
    assert (verdict.cause.kind, verdict.cause.ranks) == (kind, tuple(ranks))
    assert_one_screen(messages.verdict(verdict))


def cost(ranks, ending):
    """Lines of Python run, bytes sent and peak bytes held. None depends on how busy the machine is."""
    lines, before = itertools.count(), sys.gettrace()

    def trace(*_):
        next(lines)
        return trace

    sys.settrace(trace)
    try:
        _, sent = simulate(ranks, ending)
    finally:
        sys.settrace(before)
    return next(lines), sent, simulated_peak(ranks, ending)


@pytest.mark.parametrize("ending", ENDINGS)
def test_work_and_memory_grow_linearly(ending):
    simulate(16, ending)  # fills the caches, which would pad the smaller figures
    work, sent, held = (large / small for small, large in zip(cost(1_000, ending), cost(10_000, ending), strict=True))
    assert work < LINEAR
    assert sent < LINEAR
    assert held < 2 * LINEAR  # tables grow by doubling
