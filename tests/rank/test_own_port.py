"""A script that picks its own port works wherever it works without Muster, and `--env` is never silently overridden."""

import socket

import pytest

pytestmark = pytest.mark.integration

OPT_OUT = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
TRAIN = """
    import os, sys
    import torch.distributed as dist
    how, port = sys.argv[1:]
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    options = {}
    if how == "tcp":
        options["init_method"] = f"tcp://127.0.0.1:{port}"
    elif how == "env":
        os.environ["MASTER_PORT"] = port
    else:
        options["store"] = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), size, is_master=rank == 0)
    dist.init_process_group("gloo", rank=rank, world_size=size, **options)
    dist.barrier()
    print("trained")
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("command", "how", "env", "ranks"),
    [
        ("run -n 2", "tcp", {}, 2),
        ("run -n 1 --cold", "env", {}, 1),
        ("torchrun --standalone --nproc-per-node 2", "tcp", OPT_OUT, 2),
        ("torchrun --nproc-per-node 2 --env TORCHELASTIC_USE_AGENT_STORE=False", "store", {}, 2),
    ],
)
def test_a_script_may_choose_its_port_or_serve_the_store(ws, command, how, env, ranks):
    ws.write("train.py", TRAIN)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    result = ws.muster(*command.split(), "--hang-timeout", "30", "train.py", how, str(port), env=env)
    assert result.stdout.count("trained") == ranks
    assert "no effect" not in result.stderr


@pytest.mark.parametrize(("flags", "value"), [("--standalone", "False"), ("--master-port 29611", "True")])
def test_the_opt_out_holds_only_where_torchrun_heeds_it(ws, flags, value):
    argv = ["torchrun", *flags.split(), "--no-python", "printenv", "TORCHELASTIC_USE_AGENT_STORE"]
    assert ws.muster(*argv, env=OPT_OUT).stdout == ws.run(*argv, env=OPT_OUT).stdout == f"{value}\n"


@pytest.mark.parametrize(
    "name", ["RANK", "MASTER_PORT", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_NAME", "OMP_NUM_THREADS"]
)
def test_a_variable_from_env_arrives_or_is_warned_of(ws, name):
    result = ws.muster("run", "-n", "2", "--no-check", "--env", f"{name}=7", "--no-python", "printenv", name)
    assert (result.stdout == "7\n7\n") != (f"--env {name} has no effect" in result.stderr)
