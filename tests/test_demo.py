"""The example that `make demo` trains."""

import re

import pytest

from tests.support.demo import EXAMPLE, losses

pytestmark = pytest.mark.integration


def test_it_starts_warm_and_learns_pythons_own_text(ws):
    result = ws.muster("run", "-n", "2", EXAMPLE, "--steps", "30", "--batch", "4", env={"CUDA_VISIBLE_DEVICES": ""})
    assert re.search(r"warm start: imported torch\b.*torch\._dynamo", result.stderr)
    first, last = losses(result.stdout)
    assert last < first - 1.5
    assert len(result.stdout.partition("sample:\n")[2]) > 200
    assert not re.search(r"^\s*(import|from) muster", EXAMPLE.read_text(), re.MULTILINE)


def test_it_learns_the_file_that_it_is_given(ws):
    ws.write("my text.txt", "muster the ranks. " * 200)
    arguments = ["--data", "my text.txt", "--steps", "50", "--batch", "4"]
    env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = ws.muster("deepspeed", "--num_gpus", "2", EXAMPLE, *arguments, env=env)
    assert losses(result.stdout)[-1] < 0.5
    assert result.stdout.partition("sample:\n")[2].count("the ranks") > 5


@pytest.mark.parametrize(("text", "complaint"), [(None, "cannot read data.txt"), ("short", "data.txt has 5 bytes")])
def test_unusable_data_is_named(ws, text, complaint):
    if text:
        ws.write("data.txt", text)
    result = ws.muster("run", EXAMPLE, "--data", "data.txt", code=2)
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr
