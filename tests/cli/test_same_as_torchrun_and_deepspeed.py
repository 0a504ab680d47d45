"""One script under the real torchrun and deepspeed, and under Muster warm and cold."""

import json
import re
import socket

import pytest

pytestmark = pytest.mark.integration

TRAIN = """
    import json, os, sys
    warm = "libtorch" in open("/proc/self/maps").read()
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(ddp.parameters())
    torch.manual_seed(rank)
    for _ in range(10):
        loss = (ddp(torch.randn(256, 64)) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    facts = {
        "warm": warm, "env": dict(os.environ), "argv": sys.argv, "cwd": os.getcwd(), "path": sys.path,
        "file": __file__, "python": sys.executable, "unbuffered": sys.stdout.write_through,
        "threads": torch.get_num_threads(), "loss": loss.item().hex(),
    }
    with open(f"{rank}.json", "w") as file:
        json.dump(facts, file)
    # The graph and the reducer keep gloo's threads alive, and one that frees a tensor while Python exits aborts it.
    del ddp, loss
    __import__("gc").collect()
    dist.barrier()
    dist.destroy_process_group()
"""

ECHO = """
    import json, os, sys
    facts = {"env": dict(os.environ), "argv": sys.argv, "cwd": os.getcwd(), "path": sys.path, "name": __spec__.name}
    with open(os.environ["RANK"] + ".json", "w") as file:
        json.dump(facts, file)
"""

ARGUMENTS = ["I'm", "--x=a b", "", "$HOME", "%n", '{"a":1,"b":2}', "${local_rank}", "é\n", "--", "-m", "*"]

# Every variable whose value may differ from the real launcher's, with the form that it must have under both.
CHOSEN_AFRESH = {
    "MASTER_PORT": r"\d+",
    "TORCHELASTIC_RUN_ID": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "TORCHELASTIC_ERROR_FILE": r"/.+/attempt_0/\d/error\.json",
}


def facts(ws, *command, env=None):
    result = ws.run(*command, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    found = []
    for path in sorted(ws.path.glob("?.json")):
        found.append(json.loads(path.read_text()))
        path.unlink()
    assert len(found) == 2
    return found


def assert_same(ours, theirs, differing):
    for our, their in zip(ours, theirs, strict=True):
        for name in differing:
            assert re.fullmatch(CHOSEN_AFRESH[name], our["env"][name])
            assert re.fullmatch(CHOSEN_AFRESH[name], their["env"][name])
        names = {*our["env"], *their["env"]} - set(differing)
        pairs = {name: (our["env"].get(name), their["env"].get(name)) for name in names}
        assert {name: pair for name, pair in pairs.items() if pair[0] != pair[1]} == {}
        assert our | {"env": None, "warm": None} == their | {"env": None, "warm": None}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.parametrize("tool", ["torchrun", pytest.param("deepspeed", marks=pytest.mark.slow)])
def test_training_is_the_same_bit_for_bit(ws, tool):
    ws.write("code/train.py", TRAIN)
    # The real deepspeed always takes port 29500, which another job on this machine may hold.
    flags = ["--nproc-per-node", "2"] if tool == "torchrun" else ["--num_gpus", "2", "--master_port", free_port()]
    command = [*flags, "code/train.py", *ARGUMENTS]
    theirs = facts(ws, tool, *command)
    warm = facts(ws, "muster", tool, *command)
    cold = facts(ws, "muster", tool, "--cold", *command)
    assert [rank["warm"] for rank in warm + cold] == [True, True, False, False]
    assert theirs[0]["loss"] != theirs[1]["loss"]
    for ours in (warm, cold):
        assert_same(ours, theirs, differing=CHOSEN_AFRESH if tool == "torchrun" else [])


def test_torchrun_with_a_module_and_every_variable_chosen(ws):
    ws.write("package/echo.py", ECHO)
    command = ["torchrun", "--master-addr", "localhost", "--master_port", free_port(), "--rdzv-id", "job7"]
    command += ["--max-restarts", "2", "--virtual-local-rank", "--signals-to-handle", "SIGTERM,SIGUSR1"]
    command += ["-m", "package.echo", "--", "a"]
    env = {"PET_NPROC_PER_NODE": "2", "PET_ROLE": "trainer", "CUDA_VISIBLE_DEVICES": "3,1", "OMP_NUM_THREADS": "3"}
    env |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "PYTHONPATH": "lib::other", "RANK": "9", "MASTER_PORT": "1"}
    theirs = facts(ws, *command, env=env)
    assert_same(facts(ws, "muster", *command, env=env), theirs, differing=["TORCHELASTIC_ERROR_FILE"])


def test_torchrun_substitutes_the_local_rank_without_braces_too(ws):
    ws.write("echo.py", ECHO)
    command = ["torchrun", "--nproc-per-node", "2", "-m", "echo", "--out=logs/$local_rank.txt", "$local_ranks"]
    theirs = facts(ws, *command)
    assert theirs[1]["argv"][1] == "--out=logs/1.txt"
    assert_same(facts(ws, "muster", *command), theirs, differing=CHOSEN_AFRESH)


def test_deepspeed_with_a_module_and_a_filter(ws):
    ws.write("package/echo.py", ECHO)
    ws.write("hosts", "localhost slots=4\n")
    ws.write(".deepspeed_env", "ONLY_FOR_OTHER_HOSTS=1\n")
    command = ["deepspeed", "-H", "hosts", "--no_ssh_check", "--include", "localhost:3,1", "--master_addr", "127.0.0.1"]
    command += ["--master_port", free_port(), "--no_local_rank", "--module", "package.echo", "--", "a"]
    env = {"PYTORCH_NVML_BASED_CUDA_CHECK": "0", "PYTHONPATH": "lib"}
    theirs = facts(ws, *command, env=env)
    assert_same(facts(ws, "muster", *command, env=env), theirs, differing=[])
