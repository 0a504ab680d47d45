"""`make gpu` runs where nobody can debug it, so its harness and its scripts are run here on the CPU."""

import json
import sys

import pytest

from tests.gpu.cases import CASES
from tests.support.harness import ROOT

SMI = "#!/bin/sh\n" + "".join(
    f"echo 'GPU-{letter * 4}-{index}, [N/A], [N/A], [N/A], [N/A], [N/A], [N/A], [N/A], [N/A], {ecc}'\n"
    for index, (letter, ecc) in enumerate(zip("abcd", "0007", strict=True))
)


def make_gpu(ws, arguments, **options):
    output = ws.path / "results.json"
    command = ["make", "-C", ROOT, "gpu", f"PYTHON={sys.executable}", f"GPU_ARGS={arguments} --output {output}"]
    result = ws.run(*command, **options)
    return result, json.loads(output.read_text()) if output.exists() else None


@pytest.mark.integration
def test_without_a_gpu_it_says_so_and_fails(ws):
    result, written = make_gpu(ws, "", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode and "found no GPU" in result.stderr
    assert written is None


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_every_case_passes_on_the_cpu_or_says_what_it_needs(ws):
    result, written = make_gpu(ws, "--rehearse --jobs 2 --seconds 1200 --case-seconds 240", timeout=1400)
    assert result.returncode == 0, result.stdout
    assert written["rehearsal"] and written["summary"].keys() == {case.__name__ for case in CASES}
    skipped = {name for name, status in written["summary"].items() if status == "skipped"}
    assert skipped <= {"warm_start_with_torchao", "health_probe_and_top"}
    assert "gloo:all_reduce" in written["cases"]["hang_of_an_absent_rank"]["files"]["record-dump-0.json"]


@pytest.mark.slow
def test_a_case_that_hangs_or_fails_costs_no_other(ws, driver):
    ws.write("bin/nvidia-smi", SMI, executable=True)
    env = {"PATH": f"{ws.path / 'bin'}:{ws.env['PATH']}", "LD_LIBRARY_PATH": driver}
    cases = "hang_of_an_absent_rank health_probe_and_top restart_waits_for_memory"
    result, written = make_gpu(ws, f"--rehearse --case-seconds 15 --only {cases}", env=env)
    assert result.returncode
    assert [written["summary"][name] for name in cases.split()] == ["timed out", "failed", "passed"]
    assert written["cases"]["health_probe_and_top"]["why"] == "expected ecc.errors.uncorrected.volatile.total to be 7"
    assert written["cases"]["hang_of_an_absent_rank"]["commands"][0]["stderr"]
