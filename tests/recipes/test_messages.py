"""The exact text of the recipes' most common messages. Update it with `pytest --inline-snapshot=fix`."""

# ruff: noqa: E501

import importlib
import re

import pytest
import torch.distributed as dist
from inline_snapshot import snapshot

from muster.errors import UsageError
from muster.training.distributed import World
from tests.recipes.plain import PRETRAIN, SFT


@pytest.fixture
def run(lab, ws, monkeypatch, capsys):
    """Return a function that runs a recipe in this process, and returns what it printed or its error."""

    def run(command, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("sys.argv", command.split())
        monkeypatch.setattr("muster.training.loop.Training._handle_signals", lambda self: None)
        capsys.readouterr()
        try:
            importlib.import_module(f"muster.recipes.{command.split()[0]}").main(World())
            text = capsys.readouterr().out
        except UsageError as error:
            text = error.render()
        return re.sub(r"loss .*", "loss ...", text).replace(str(ws.path), "/data")

    yield run
    if dist.is_initialized():
        dist.destroy_process_group()


def test_training_stops_and_resumes(run):
    command = PRETRAIN + "--save out --log-interval 2 "
    assert run(command + "--exit-interval 2") == snapshot("""\
training on 1 rank (fp32): 4 steps of 8 samples
step 1/4  loss ...
step 2/4  loss ...
stopped at step 2 of 4, as --exit-interval asks
saved the model to /data/out
""")
    assert run(command) == snapshot("""\
resuming from /data/out/checkpoints/step-00000002
training on 1 rank (fp32): 4 steps of 8 samples
step 3/4  loss ...
step 4/4  loss ...
valid at step 4: loss ...
saved the model to /data/out
""")
    assert run(command + "--seed 7") == snapshot("""\
muster: error: cannot resume from /data/out/checkpoints/step-00000004: the data set has changed
  --seed: was 1234, is now 7
  hint: restore the earlier settings; or, to start afresh, use another output directory, or delete /data/out/checkpoints\
""")


def test_a_flag_is_wrong(run):
    assert run(SFT + "--max_seq_length 8") == snapshot("""\
muster: error: muster.recipes.sft does not support --max_seq_length
  hint: did you mean --max_seq_len?\
""")
    assert run(SFT + "--max_steps 0") == snapshot("""\
muster: error: argument --max_steps: expected an integer, at least 1, not '0'
  hint: see `python -m muster.recipes.sft --help`\
""")
    assert run(SFT + "--max_seq_len 4096") == snapshot("""\
muster: error: --max_seq_len is 4096, but this model accepts at most 2048 tokens
  hint: use --max_seq_len 2048\
""")
    assert run(SFT + "--lora_dim 4 --lora_module_name transformer.h.") == snapshot("""\
muster: error: --lora_module_name 'transformer.h.' matches no layer of this model
  to adapt every layer: model.decoder.layers.
  to adapt one kind: k_proj, v_proj, q_proj, out_proj, fc1, fc2
  hint: write --lora_module_name model.decoder.layers.\
""")


def test_the_ranks_do_not_divide_the_batch_or_the_model(run):
    assert run(PRETRAIN + "--micro-batch-size 1 --global-batch-size 4", WORLD_SIZE="3") == snapshot("""\
muster: error: --global-batch-size 4 is not divisible by 3, the micro-batch size times the number of data-parallel ranks: use --global-batch-size 3 or 6
  hint: change the parallel sizes, the batch size or the number of ranks; or run Megatron itself under Muster: muster torchrun --megatron-helpers ... pretrain_gpt.py ...\
""")
    assert run(PRETRAIN + "--tensor-model-parallel-size 3", WORLD_SIZE="4") == snapshot("""\
muster: error: the world size, 4, is not divisible by the model-parallel size, 3
  on 4 ranks, these would work: no tensor or expert parallelism; --tensor-model-parallel-size 2; --tensor-model-parallel-size 4
  hint: change the parallel sizes, the batch size or the number of ranks; or run Megatron itself under Muster: muster torchrun --megatron-helpers ... pretrain_gpt.py ...\
""")


def test_the_ranks_were_started_without_a_launcher(run):
    assert run(PRETRAIN, SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="8") == snapshot("""\
muster: error: 8 processes were started, but init_process_group cannot connect them
  these environment variables are not set: RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT
  hint: start the recipe with `muster run` or torchrun, not directly with srun or mpirun\
""")
