"""A real Slurm as sites set it up: CPU binding, GPUs by the task, preemption with a grace time, and job arrays.

`RIG_SLURM` runs these on another version of Slurm. See `tests/support/rig/slurm.sh`.
"""

import json
import os
import re
import signal

import pytest

from tests.support.clusters import FOUR, SAVES, shown
from tests.support.harness import Live, wait_until
from tests.support.steps import script

REPORT = """
    import json, os
    env = {name.removeprefix("SLURM_"): value for name, value in os.environ.items()}
    print("is", json.dumps(env | {"cpus": len(os.sched_getaffinity(0))}))
"""
ALL_CPUS = min(len(os.sched_getaffinity(0)), 4)


def reports(ws, login, header, *flags, **options):
    ws.write("report.py", REPORT)
    log = login.batch(f"muster run {' '.join(flags)} report.py", header=header, **options)
    assert "job succeeded" in log, log
    return sorted(map(json.loads, shown(log)), key=lambda env: int(env["RANK"]))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "header",
    [
        "--ntasks-per-node=2 --gpus-per-task=1 -c2 --hint=nomultithread",
        "--gpus-per-node=2 --cpus-per-gpu=2",
        slow("--ntasks-per-node=1 --gres=gpu:2 -c4 --threads-per-core=1"),
        slow("--ntasks-per-node=2 --gres=gpu:2 -c2 --gpu-bind=single:1"),
        slow("--ntasks-per-node=1 --gpus-per-task=2 -c4 --mem-per-cpu=500M"),
        slow("--gpus=4 --ntasks-per-gpu=1 -c2"),
        slow("--gres=gpu:1 --exclusive"),
    ],
)
def test_ranks_get_every_gpu_and_cpu_in_one_step(ws, login, header):
    ranks = reports(ws, login, f"-N2 {header}")
    assert [(env["CUDA_VISIBLE_DEVICES"], env["cpus"]) for env in ranks] == [("0,1", ALL_CPUS)] * 4
    assert {(env["STEP_ID"], env["STEP_NUM_NODES"]) for env in ranks} == {("0", "2")}


def test_nodes_with_unequal_numbers_of_gpus_each_give_all(ws, login):
    assert len(reports(ws, login, "-N2 --gpus=3")) == 3


def test_slurms_variables_are_right_on_every_node(ws, login):
    ranks = reports(ws, login, "-N2 --ntasks-per-node=2 -c2 --gpus-per-node=2 --job-name={mine}")
    names = "PROCID NODEID NTASKS NNODES CPUS_PER_TASK GPUS_PER_NODE GPUS_ON_NODE NTASKS_PER_NODE JOB_NAME"
    found = [" ".join(env[name] for name in names.split()) for env in ranks]
    assert found == [f"{node} {node} 2 2 2 2 2 2 {{mine}}" for node in (0, 0, 1, 1)]
    assert not [name for name in ranks[0] if "CALLBACK" in name]


def test_ranks_that_replace_the_tasks_of_srun_get_their_numbers(ws, login):
    ws.write("ids.py", "from os import environ as e; print('is', e['RANK'], e['SLURM_PROCID'], e['SLURM_LOCALID'])")
    said = login.run("srun", "-N2", "--ntasks-per-node=2", "--gpus-per-node=2", "muster", "run", "ids.py")
    assert shown(said.stdout) == ["0 0 0", "1 1 1", "2 2 0", "3 3 1"]
    assert "was given GPUs (CUDA_VISIBLE_DEVICES=0,1), but no driver shows any" in said.stderr


def test_a_batch_scripts_own_choice_of_gpus_is_warned_of_or_kept(login):
    lines = ["export CUDA_VISIBLE_DEVICES=1", "muster run show.py", "echo ---"]
    log = login.batch(*lines, "muster run --env CUDA_VISIBLE_DEVICES show.py", header="-N2 --gpus-per-node=2 -c2")
    replaced, kept = log.split("---")
    assert "Slurm replaces this shell's CUDA_VISIBLE_DEVICES=1" in replaced and len(shown(replaced)) == 4
    assert "Slurm replaces" not in kept and len(shown(kept)) == 2


def test_tasks_that_see_only_their_own_gpus_get_the_lines_to_write(login):
    request = "srun -N2 --ntasks-per-node=2 --gpus-per-task=1 muster run show.py"
    assert "hid each task's GPUs" in login.run(*request.split(), code=2).stderr


def test_idle_gpus_and_nodes_and_too_few_cpus_are_warned_of(login):
    log = login.batch(
        "muster run --nnodes 1 -n 1 show.py", "echo ---", "muster run show.py", header="-N2 --gpus-per-node=2 -c1"
    )
    part, whole = log.split("---")
    assert "has 2 nodes, and this command uses only 1" in part
    assert "has 2 GPUs on this host, and starts only 1 rank" in part
    assert "2 ranks share 1 CPU" in whole
    assert "only 1" not in whole


def test_nodes_that_cannot_connect_back_each_get_a_step(ws, login):
    refused = "#!/bin/sh\necho export SLURM_LAUNCH_NODE_IPADDR=10.77.0.3\n"  # Nothing listens there.
    ws.write("prolog", refused, executable=True)
    # srun hears of a task's exit on another connection than its output, so that line can come first.
    reordered = '/usr/bin/srun "$@" 2>said; grep ^srun: said >&2; sleep 0.3; grep -v ^srun: said >&2; exit 1'
    env = login.wrap("srun", f'if [ -n "$MUSTER_STEP_CALLBACK" ]; then {reordered}; fi')
    env |= {"SLURM_TASK_PROLOG": str(ws.path / "prolog")}
    log = login.batch("muster run show.py", header="-w n1,n2 --gpus-per-node=2", env=env)
    assert shown(log) == FOUR
    assert re.search(r"each node gets its own step.*cannot connect to the coordinator at 10\.77\.0\.3", log)


def test_a_connection_without_the_token_is_given_nothing(ws, login):
    knock = """
        import os, socket
        port = int(os.environ["MUSTER_STEP_CALLBACK"].split()[0])
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(f"{'0' * 32} stream n2".encode().ljust(320))
            open("answer", "wb").write(connection.recv(100))
    """
    ws.write("knock.py", knock)
    env = login.wrap("srun", "python knock.py")
    assert shown(login.batch("muster run show.py", header="-w n1,n2 --gpus-per-node=2", env=env)) == FOUR
    assert (ws.path / "answer").read_bytes() == b""


def test_the_loss_of_one_nodes_task_leaves_the_others_to_a_spare(ws, login):
    script(
        ws, "print('is', muster.attempt(), RANK); muster.attempt() == 1 and (ready(), idle())", imports="import muster"
    )
    job = login.submit("--nnodes", "2", "--spares", "1", "--gpus", "1", "train.py", env={"SLURM_KILL_BAD_EXIT": "1"})
    ws.wait_for("ready0", "ready1")
    (agent,) = login.rig.named("n2", "muster-agent")
    task = [agent.parent(), agent, *agent.children(recursive=True)]
    for number in signal.SIGSTOP, signal.SIGKILL:
        for process in task:
            process.send_signal(number)
    assert shown(job.finish()) == ["1 0", "1 1", "2 0", "2 1"]
    assert login.why()["earlier_attempts"][0]["cause"]["hosts"] == ["n2"]


def test_srun_in_an_interactive_shell_starts_one_job(ws, login):
    ws.write("typed.sh", "srun --overlap -N2 -n2 muster run show.py >joined 2>&1\nmuster run show.py >spread 2>&1")
    shell = "srun -w n1,n2 -N2 -n2 --gpus-per-node=2 --pty sh -c '[ $SLURM_PROCID != 0 ] || sh typed.sh'"
    login.run("script", "-qec", shell, "/dev/null")
    assert shown((ws.path / "joined").read_text()) == shown((ws.path / "spread").read_text()) == FOUR


def test_a_batch_job_that_is_submitted_from_a_step_uses_all_its_nodes(ws, login):
    ws.write("job.sh", "#!/bin/sh\n#SBATCH -w n1,n2 -N2 -n2 --gpus-per-node=2\nmuster run show.py\n")
    login.run("srun", "-w", "n3", "sbatch", "--output=out", "job.sh")
    login.await_empty_queue()
    assert shown((ws.path / "out").read_text()) == FOUR


@pytest.mark.parametrize("before", ["srun", "srun env PATH=$(dirname $(command -v muster))", slow("")])
def test_the_nodes_names_need_not_resolve(login, before):
    with login.rig.without_names():
        assert shown(login.batch(f"{before} muster run show.py", header="-w n1,n2 --gpus-per-node=2")) == FOUR


@pytest.mark.parametrize("nodes", ["1", slow("2")])
def test_ranks_save_when_the_grace_time_of_a_preemption_begins(ws, login, nodes):
    script(ws, SAVES, imports="import muster")
    job = login.submit("--nnodes", nodes, "--partition", "grace", "train.py")
    ws.wait_for("ready0")
    wait_until(lambda: "muster" in login.rig.ask("n1", "squeue", "-hs", "-o", "%j"))
    wait_until(lambda: login.field(job.number, "Requeue") == "1")
    urgent = Live(ws, *login.rig.on("n1"), "srun", "-p", "urgent", "-N3", "--exclusive", "true", name="urgent")
    job.says(f"Slurm preempted job {job.number}")  # The grace time is ten minutes.
    assert (ws.path / "saved0").exists()
    urgent.finish()
    login.hurry(job.number)
    job.finish()


def test_without_scontrol_the_time_limit_is_read_from_the_environment(ws, login):
    script(ws, SAVES, imports="import muster")
    times = "SLURM_JOB_START_TIME=$(($(date +%s) - 3500)) SLURM_JOB_END_TIME=$(($(date +%s) + 100))"
    log = login.batch(f"srun env {times} PATH=$(dirname $(command -v muster)) muster run --save-ahead 98 train.py")
    assert "about to reach its time limit of 1h" in log
    assert (ws.path / "saved0").exists()


def test_an_array_has_a_run_for_each_task(ws, login):
    script(ws, "print('is', index := os.environ['SLURM_ARRAY_TASK_ID']); sys.exit(7 if index == '3' else 0)")
    result = login.muster("run", "--on", "slurm", "--sbatch=--array=1-5:2", "train.py", code=7)
    assert shown(result.stdout) == ["1", "3", "5"]
    assert "2 of the array's 3 tasks succeeded" in result.stderr
    rows = json.loads(login.muster("ps", "--json").stdout)
    assert {row["run"][-2:]: row["status"] for row in rows} == {"-1": "succeeded", "-3": "failed", "-5": "succeeded"}


def test_each_run_of_an_array_is_asked_and_stopped_by_itself(ws, login):
    submitted = login.muster("run", "--on", "slurm", "--detach", "--sbatch=-a0-2%1", "--sbatch=-wn2", "idle.py")
    first, second, third = submitted.stdout.split()
    ws.wait_for("ready0")
    assert "pending" in login.why(second)["waiting"]
    assert "in idle" in login.muster("stacks", first).stdout
    login.muster("stop", second)
    assert [login.why(run)["status"] for run in (first, second, third)] == ["running", "stopped", "running"]


@pytest.mark.parametrize("hostfile", [[], ["--hostfile", "hosts"]])
def test_deepspeed_with_the_slurm_launcher_needs_no_ssh(ws, login, hostfile):
    ws.write("hosts", "n1 slots=2\nn2.cluster.example slots=2\n")
    env = login.wrap("ssh", "exit 255")
    command = "muster", "deepspeed", "--launcher", "slurm", "--no_local_rank", *hostfile, "show.py"
    result = login.run("salloc", "-w", "n1,n2", "--gpus-per-node=2", *command, env=env)
    assert shown(result.stdout) == FOUR
    assert "no effect" not in result.stderr


def test_a_job_that_sbatch_gave_up_on_still_finds_its_run(ws, login):
    said = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    env = login.wrap("sbatch", '/usr/bin/sbatch "$@" >/dev/null', f"echo {said} >&2", "exit 1")
    assert "may be queued" in login.muster("run", "--on", "slurm", "show.py", env=env, code=1).stderr
    login.await_empty_queue()
    assert login.why()["status"] == "succeeded"


def test_a_job_on_another_cluster_is_asked_about_there(ws, login):
    """The rig has one cluster and no slurmdbd, so wrappers play a local controller that lacks the job."""
    login.wrap(
        "sbatch", '[ "$SLURM_JWT" = token ] || exit 1', 'echo "$(unset SLURM_JWT; /usr/bin/sbatch "$@");far"', "exit"
    )
    for program in ("scontrol", "scancel"):
        here = '[ "$SLURM_CLUSTERS" = far ] || { echo Invalid job id specified >&2; exit 1; }'
        env = login.wrap(program, here, "unset SLURM_CLUSTERS")
    login.muster("run", "--on", "slurm", "--detach", "--sbatch=--hold", "show.py", env=env | {"SLURM_JWT": "token"})
    assert "pending" in login.muster("ps", env=env).stdout
    assert "was cancelled" in login.muster("stop", env=env).stderr
