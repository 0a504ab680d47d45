"""No healthy program is ever ended, and a planted fault is traced to its rank."""

import concurrent.futures
import random

import pytest

from tests.support.harness import wait_until
from tests.support.random_programs import draw

pytestmark = pytest.mark.integration

LANES = 12  # the programs mostly sleep


@pytest.mark.parametrize(
    "seeds",
    [range(6), pytest.param(range(6, 506), marks=[pytest.mark.slow, pytest.mark.timeout(3600)])],
    ids=["some", "many"],
)
def test_random_programs(ws, seeds):
    cases = [(seed, with_fault) for seed in seeds for with_fault in (False, True)]

    def run_lane(lane):
        """Each has a folder of its own, in which torch stays imported."""
        options, wrong = {"cwd": ws.path / str(lane), "env": {"MUSTER_HOME": str(ws.home / str(lane))}}, []
        for seed, with_fault in cases[lane::LANES]:
            program = draw(random.Random(seed), with_fault=with_fault)
            ws.write(f"{lane}/train.py", program.text)
            flags = "-n", str(program.ranks), "--hang-warn=2", "--keep-warm=5m", *program.flags
            result = ws.muster("run", *flags, "train.py", code=None, **options)
            cause = ws.why(**options)["cause"]
            expected = (program.kind, [program.culprit]) if with_fault else None
            if (cause and (cause["kind"], cause["ranks"])) != expected or (result.returncode != 0) != with_fault:
                wrong.append(f"seed {seed}: expected {expected}\n{program.text}\n{result.stderr[-3000:]}")
        ws.muster("clean", **options)
        return wrong

    with concurrent.futures.ThreadPoolExecutor(LANES) as pool:
        wrong = [each for found in pool.map(run_lane, range(LANES)) for each in found]
    wait_until(lambda: not ws.processes())
    assert not wrong, f"{len(wrong)} of {len(cases)} went wrong:\n" + "\n".join(wrong[:8])
