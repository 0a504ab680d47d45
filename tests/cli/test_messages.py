"""The exact text of usage errors, hints and notices of unused flags. Update it with `pytest --inline-snapshot=fix`."""

import shlex

import pytest
from inline_snapshot import snapshot


@pytest.fixture
def muster(ws):
    """Run a command line beside an empty `train.py`, and return its stderr with its exit code."""
    ws.write("train.py", "")

    def run(line):
        result = ws.muster(*shlex.split(line), code=None)
        text = result.stderr.replace(str(ws.path), "/work").replace(str(ws.home), "/muster")
        return f"{text}[exit code {result.returncode}]"

    return run


def unused(text):
    return [line for line in text.splitlines() if " no effect" in line]


def test_an_unknown_command(muster):
    assert muster("torchrn train.py") == snapshot("""\
muster: error: unknown command 'torchrn'
  hint: did you mean `muster torchrun`?
[exit code 2]\
""")
    assert muster("train.py") == snapshot("""\
muster: error: unknown command 'train.py'
  hint: write `muster run train.py`; if the script starts its own ranks, write `muster python train.py`
[exit code 2]\
""")
    assert muster("LR=1e-5 run train.py") == snapshot("""\
muster: error: unknown command 'LR=1e-5'
  hint: put environment variables before `muster`
[exit code 2]\
""")


def test_a_flag_of_another_launcher(muster):
    assert muster("run --config_file a.yaml train.py") == snapshot("""\
muster: error: muster run has no flag --config_file
  hint: that flag belongs to accelerate launch: write `muster accelerate launch --config_file ...`
[exit code 2]\
""")
    assert muster("run --master_port 29501 train.py") == snapshot("""\
muster: error: muster run has no flag --master_port
  hint: that flag belongs to torchrun: write `muster torchrun --master_port ...`
[exit code 2]\
""")
    assert muster("run --nproc_per_node 2 train.py") == snapshot("""\
muster: error: muster run has no flag --nproc_per_node
  hint: write -n N for N ranks on each host, or keep the flag and write `muster torchrun`
[exit code 2]\
""")
    assert muster("exec --num_gpus 2 deepspeed train.py") == snapshot("""\
muster: error: muster exec has no flag --num_gpus
  hint: that flag belongs to deepspeed: put it after `deepspeed` in the command, or write -n N for N ranks on each host
[exit code 2]\
""")


def test_a_misspelt_flag_or_a_bad_value(muster):
    assert muster("run --max-restrats 2 train.py") == snapshot("""\
muster: error: muster run has no flag --max-restrats
  hint: did you mean --max-restarts?
[exit code 2]\
""")
    assert muster("check -n two train.py") == snapshot("""\
muster: error: argument -n: expected a whole number, from 1 to 4096, not 'two'
  hint: see `muster check --help`
[exit code 2]\
""")
    assert muster("torchrun -n 2 --nproc-per-node 4 train.py") == snapshot("""\
muster: error: -n and --nproc-per-node disagree
  hint: keep one of them
[exit code 2]\
""")
    assert muster("deepspeed --num_gpus 2 --include localhost:0 train.py") == snapshot("""\
muster: error: --num_nodes and --num_gpus cannot be used with --include or --exclude
  hint: keep one kind
[exit code 2]\
""")


def test_a_program_that_is_not_a_script(muster, ws):
    ws.write("wrap.sh", "true", executable=True)
    assert muster("run torchrun train.py") == snapshot("""\
muster: error: torchrun is a launcher, not a script
  hint: write `muster torchrun ...`
[exit code 2]\
""")
    assert muster("run wrap.sh") == snapshot("""\
muster: error: wrap.sh is a shell script, not a Python script
  hint: write `muster ./wrap.sh` to run it once, and Muster takes over the launcher inside
[exit code 2]\
""")
    assert muster("run -m muster.recipes.absent") == snapshot("""\
muster: error: Muster has no recipe 'absent'
  hint: muster.recipes has: dpo, pretrain, reward, sft, summarize
[exit code 2]\
""")


def test_hosts_that_cannot_be_used(muster, ws):
    ws.write("hosts", "node-a slots=2\nnode-b slots=two\n")
    assert muster("run --hostfile hosts train.py") == snapshot("""\
muster: error: hosts:2: cannot read 'node-b slots=two' as a host
  hint: write it as: node-b slots=N
[exit code 2]\
""")
    assert muster("run --hosts node-a,node-b --include node-c train.py") == snapshot("""\
muster: error: --include names the unknown host 'node-c'
  --hosts lists: node-a, node-b
  hint: name one of those
[exit code 2]\
""")


def test_a_task_file_with_a_mistake(muster, ws):
    ws.write("typo.yaml", "num_node: 2\nrun: echo\n")
    ws.write("secret.yaml", "secrets:\n  DEMO_KEY:\nrun: echo\n")
    assert muster("run typo.yaml") == snapshot("""\
muster: error: typo.yaml:1: a task has no key 'num_node'
  hint: did you mean 'num_nodes'?
[exit code 2]\
""")
    assert muster("run secret.yaml") == snapshot("""\
muster: error: secret.yaml gives no value for DEMO_KEY
  hint: export DEMO_KEY in this shell
[exit code 2]\
""")


def test_a_submission_that_no_scheduler_could_take(muster):
    assert muster("run --spot train.py") == snapshot("""\
muster: error: --spot needs --on sky
  hint: add that, or drop the flag
[exit code 2]\
""")
    assert muster("run --on slurm absent.py") == snapshot("""\
muster: error: there is no script absent.py in /work
  hint: check its name; --no-check submits it all the same
[exit code 2]\
""")
    assert muster("run --on slurm --dry-run --sbatch=--array=2-0 train.py") == snapshot("""\
muster: error: cannot read --array=2-0
  hint: write it as 0-15, 1,3,5, 0-15:4 or 0-15%2
[exit code 2]\
""")
    assert muster("torchrun --on sky --dry-run train.py") == snapshot("""\
muster: error: --on sky is for `muster run` and `muster exec`
  hint: put this command in a task file's `run`
[exit code 2]\
""")
    assert muster("run --on sky --dry-run --spares 1 train.py") == snapshot("""\
muster: error: a SkyPilot cluster has a fixed size
  hint: leave out --spares, and give --nnodes one number
[exit code 2]\
""")


def test_commands_that_read_runs(muster):
    assert muster("why") == snapshot("""\
muster: error: there are no runs in /muster/runs
  hint: start one with `muster run`, or set MUSTER_HOME
[exit code 2]\
""")
    assert muster("clean --older-than soon") == snapshot("""\
muster: error: cannot read --older-than soon
  hint: write a number and s, m, h, d or w, as in 12h
[exit code 2]\
""")


def test_flags_that_have_no_effect(muster):
    assert unused(muster("run --cold --mount /tmp train.py")) == snapshot(
        ["muster: --mount has no effect: it needs --image"]
    )
    assert unused(muster("torchrun --cold --monitor-interval 1 --start-method fork train.py")) == snapshot(
        [
            "muster: --monitor-interval has no effect: Muster is told of an exit at once, and does not poll",
            "muster: --start-method has no effect: ranks are forked after a warm start, or started afresh with --cold",
        ]
    )
    assert unused(muster("deepspeed --cold --launcher pdsh --force_multi train.py")) == snapshot(
        [
            "muster: --launcher has no effect: outside a Slurm allocation, Muster reaches other hosts with ssh itself",
            "muster: --force_multi has no effect: Muster runs here if the host is this machine, and otherwise uses ssh",
        ]
    )
    assert unused(muster("exec --max-restarts 1 true")) == snapshot(
        ["muster: --max-restarts had no effect: the command made no launch that Muster could take over"]
    )
