"""A real Slurm, on three test hosts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.errors import UsageError
from muster.schedulers.slurm import parse
from muster.schedulers.slurm.batch_script import batch_script
from tests.steps import scripts
from tests.support import own_ranks
from tests.support.clusters import FOUR, SAVES, SHOW, Login, shown
from tests.support.harness import Live, hurried, wait_until
from tests.support.hosts import Rig
from tests.support.steps import script

ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    print("total", int(total))
    dist.destroy_process_group()
"""
LATE_SCONTROL = """
    #!/bin/sh
    if [ "$1" = show ]; then
      [ -e saved0 ] && exit
      until [ -e ready0 ] && [ -e ready1 ]; do sleep 0.05; done
    fi
    exec /usr/bin/scontrol "$@"
"""
TWO = ("--nnodes", "2", "--gpus", "1")


@pytest.mark.parametrize(
    "request_",
    [
        "salloc -w n1,n2 --gpus-per-node=2",
        "salloc -w n1,n2 --gres=gpu:2 --ntasks-per-node=2",
        "salloc -w n1,n2 --gpus=4",
        "salloc -w n1,n2 -N2 -n4 --gpus-per-task=1",
        "srun -w n1,n2 --gpus-per-node=2",
        "srun -w n1,n2 --gpus-per-node=2 --ntasks-per-node=2",
    ],
)
def test_a_bare_command_uses_every_node_and_gpu(login, request_):
    assert shown(login.run(*request_.split(), "muster", "run", "show.py").stdout) == FOUR


def test_srun_passes_on_the_users_limit_on_open_files(login):
    command = "ulimit -Sn 200; muster run -n 1 --no-python sh -c 'ulimit -n'"
    assert login.run("salloc", "-w", "n1,n2", "sh", "-c", command).stdout.split() == ["200", "200"]


def test_a_batch_script_trains_over_srun_and_not_ssh(ws, login):
    ws.write("train.py", ALL_REDUCE)
    ws.write("bin/ssh", "#!/bin/sh\nexit 255\n", executable=True)
    ws.write("job.sh", "#!/bin/sh\n#SBATCH --nodes=2 --gpus-per-node=2\nPATH=$PWD/bin:$PATH\nmuster run train.py\n")
    login.run("sbatch", "--wait", "--output=out", "job.sh")
    assert (ws.path / "out").read_text().count("total 4") == 4


def test_the_tasks_of_srun_are_told_of_and_listed_as_one_job(ws, login):
    script(ws, "sys.exit(3) if muster.attempt() == 1 and RANK == 1 else print('is', RANK)", imports="import muster")
    said = login.run("srun", "-N3", "muster", "run", "--max-restarts", "1", "train.py").stderr
    assert [said.count(text) for text in ("on 3 ranks", "starting again", "job succeeded")] == [1, 1, 1]
    assert [len(json.loads(login.muster("ps", "--json", *flags).stdout)) for flags in ([], ["--all"])] == [1, 3]
    assert {"0", "1", "2"} == set(shown(login.muster("logs", "--attempt", "2").stdout))


@pytest.mark.parametrize("flags", [[], ["--kill-on-bad-exit"]])
def test_the_tasks_of_srun_give_one_verdict(ws, login, flags):
    script(ws, "1 / 0 if RANK == 2 else idle()")
    result = login.run("srun", "-N3", *flags, "muster", "run", "train.py", code=None)
    assert result.returncode
    assert result.stderr.count("job failed") == result.stderr.count("rank 2 on n3 raised ZeroDivisionError") == 1


def test_the_notify_command_outlasts_slurms_sigterm(ws, login):
    login.run("srun", "muster", "run", "--notify", "kill $$; cat >told", "show.py")
    assert json.loads((ws.path / "told").read_text())["status"] == "succeeded"


def test_the_tasks_of_srun_print_one_plan_with_every_node(login):
    plan = login.run("srun", "-N2", "muster", "check", "show.py").stdout
    assert [plan.count(text) for text in ("command:", "n1 (", "n2 (")] == [1, 1, 1]


def test_no_task_of_srun_ends_before_the_ranks(ws, login):
    script(ws, "time.sleep(0.5); mark(f'done{RANK}')")
    login.run("srun", "-N1", "-n2", "sh", "-c", "muster run train.py && test -e done0 -a -e done1")


def test_a_task_of_srun_that_loses_the_leader_says_so_itself(ws, login):
    script(ws, "ready(); idle()")
    job = Live(ws, *login.rig.on("n1"), "srun", "-N2", "muster", "run", "train.py")
    ws.wait_for("ready0", "ready1")
    for process in login.rig.processes("n1"):
        if process.info["name"] in ("muster", "muster-coord"):
            process.kill()
    job.says("it coordinated the job, which cannot go on without it")
    job.process.communicate(timeout=60)
    wait_until(lambda: not ws.processes())


def test_an_earlier_steps_cancellation_is_not_the_cause_of_a_crash(ws, login):
    script(ws, "os.kill(os.getpid(), signal.SIGSEGV)")
    cancelled = 'echo "slurmstepd: error: *** STEP $SLURM_JOB_ID.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***"'
    login.run("sbatch", "--output=out", input=f"#!/bin/sh\n{cancelled}\nmuster run train.py\n")
    login.await_empty_queue()
    assert login.why()["cause"]["kind"] == "signal"


def test_task_counts_that_contradict_the_request_get_the_lines_to_write(login):
    request = ["srun", "-N2", "--ntasks-per-node=2", "--gpus-per-node=2"]
    result = login.run(*request, "muster", "run", "-n", "2", "show.py", code=2)
    assert result.stderr.count("#SBATCH --ntasks-per-node=1") == 1
    assert "#SBATCH --gpus-per-node=2" in result.stderr
    assert not result.stdout


def test_a_submitted_job_gives_its_output_and_its_real_outcome(ws, login):
    text = "$(touch x); `touch x` 'a\"b"
    result = login.muster("run", "--on", "slurm", "--nnodes", "2", "-n", "2", "show.py", text)
    assert shown(result.stdout) == [f"{line} {text}" for line in FOUR]
    assert not (ws.path / "x").exists()

    script(ws, "sys.exit(7) if RANK == 1 else idle()")
    result = login.muster("run", "--on", "slurm", *TWO, "train.py", code=7)
    assert result.stderr.count("rank 1 on n2 exited") == 1
    assert login.why()["cause"]["hosts"] == ["n2"]


def test_a_task_file_is_submitted_with_its_own_size(ws, login):
    ws.write("task.yaml", "num_nodes: 2\nsetup: touch setup-$(hostname)\nrun: echo is $SKYPILOT_NODE_RANK $(hostname)")
    assert shown(login.muster("run", "--on", "slurm", "task.yaml").stdout) == ["0 n1", "1 n2"]
    assert len(list(ws.path.glob("setup-n*"))) == 2


def test_the_dry_runs_script_works_by_itself(ws, login):
    flags = "--nnodes 2 -n 2 --time 10 --account lab --partition main --sbatch=--mem=2G --dry-run show.py"
    text = login.muster("run", "--on", "slurm", *flags.split()).stdout
    assert all(f"#SBATCH --{line}\n" in text for line in ("time=10", "account=lab", "partition=main", "mem=2G"))
    assert len(text.splitlines()) < 20
    assert not login.rig.ask("n1", "squeue", "-h")
    login.run("sbatch", "--wait", "--output=out", input=text)
    assert shown((ws.path / "out").read_text()) == FOUR


def test_what_slurm_refuses_leaves_no_run(ws, login):
    result = login.muster("run", "--on", "slurm", "--partition", "none", "show.py", code=2)
    assert "Slurm did not take the job" in result.stderr
    assert "there is no script shwo.py" in login.muster("run", "--on", "slurm", "shwo.py", code=2).stderr
    assert not list(ws.home.glob("runs/*"))


@pytest.mark.parametrize("option", ["--quiet", "--out=log"])
def test_an_option_that_would_hide_the_job_from_muster_is_refused(login, option):
    assert "for itself" in login.muster("run", "--on", "slurm", f"--sbatch={option}", "show.py", code=2).stderr


def test_a_job_is_known_though_slurm_rewrites_the_path_of_its_log(ws, login):
    env = {"MUSTER_HOME": str(ws.path / "a%jb")}
    said = login.muster("run", "--on", "slurm", "--detach", "--sbatch=--hold", "show.py", env=env).stderr
    assert "asks for none of the partition's GPUs" in said
    assert "pending" in login.muster("ps", env=env).stdout


def test_a_pending_job_says_why_outlives_ctrl_c_and_can_be_stopped(login):
    job = login.submit("--sbatch=--hold", "show.py")
    job.says("is pending: it is held")
    job.press_ctrl_c()
    job.says("NOT cancelled")
    job.finish(130)
    assert login.field(job.number, "JobState") == "PENDING"
    assert "pending" in login.muster("ps").stdout
    assert "was cancelled" in login.muster("stop").stderr
    assert login.why()["status"] == "stopped"


def test_a_job_cancelled_while_pending_is_no_success(login):
    job = login.submit("--sbatch=--hold", "show.py")
    login.run("scancel", job.number)
    job.finish(143)


@pytest.mark.parametrize(("flags", "version"), [(["--sync"], "old"), ([], "new")])
def test_sync_runs_the_code_as_it_was_at_submission_and_the_run_records_what_ran(ws, login, flags, version):
    ws.write("train.py", "import helper")
    ws.write("helper.py", "print('is old')")
    job = login.submit(*flags, "--sbatch=--hold", "train.py")
    ws.write("helper.py", "print('is new')")
    login.run("scontrol", "release", job.number)
    assert shown(job.finish()) == [version]
    record = json.loads(login.muster("show", "--json", "--patch").stdout)
    assert record["command"][:4] == ["muster", "run", "--on", "slurm"] and f"is {version}" in record["patch"]
    assert record["scheduler"] == {"name": "slurm", "id": job.number} and "python" in record["packages"]


def test_sync_copies_a_workdir_that_lies_outside_this_folder(ws, login):
    ws.write("code/train.py", "print('is old')")
    ws.write("task.yaml", "workdir: ../code\nrun: python train.py")
    (ws.path / "here").mkdir()
    submit = "cd here && muster run --on slurm --sync --sbatch=--hold ../task.yaml"
    job = Live(ws, *login.rig.on("n1"), "sh", "-c", submit)
    job.says("a copy of its workdir")
    ws.write("code/train.py", "print('is new')")
    login.run("sh", "-c", "scontrol release $(squeue -h -o %i)")
    assert shown(job.finish()) == ["old"]


def test_why_logs_stacks_and_stop_work_from_the_login_node(ws, login):
    script(ws, "print('hello'); ready(); idle()")
    job = login.submit(*TWO, "--sbatch=--nodelist=n2,n3", "train.py")
    ws.wait_for("ready0", "ready1")
    assert login.why()["status"] == "running"
    wait_until(lambda: login.muster("logs", "--host", "n3").stdout == "[rank 1] hello\n")
    assert "in idle" in login.muster("stacks").stdout
    assert "ranks 0, 1 on n2, n3:" in login.muster("profile", "--seconds=0.3", "--output=flame.txt").stdout
    assert "idle (steps.py:" in (ws.path / "flame.txt").read_text()
    login.muster("stop")
    job.finish(143)
    assert login.why()["status"] == "stopped"


def test_scancel_is_a_cancellation(ws, login):
    job = login.submit(*TWO, "--max-restarts", "3", "idle.py")
    ws.wait_for("ready0", "ready1")
    login.run("scancel", job.number)
    job.finish(143)
    verdict = login.why()
    assert (verdict["status"], verdict["cause"]["kind"], verdict["attempts"]) == ("stopped", "interrupted", 1)
    assert verdict["cause"]["summary"] == f"Slurm job {job.number} was cancelled"


def test_slurms_memory_kill_is_out_of_memory(ws, login):
    script(ws, "held = b'x' * (600 << 20); idle()")
    login.submit(*TWO, "--sbatch=--mem=300M", "train.py").finish(137)
    assert login.why()["cause"]["kind"] == "out-of-memory"


@pytest.fixture
def limit_is_near(ws):
    """Flags and variables for a job whose time runs short once its ranks are ready, however slow the machine is."""
    ws.write("bin/scontrol", LATE_SCONTROL, executable=True)
    return ("--time", "30", "--save-ahead", "1800"), {"PATH": f"{ws.path / 'bin'}:{ws.env['PATH']}"}


def test_ranks_save_ahead_of_the_limit_and_the_same_run_goes_on(ws, login, limit_is_near):
    script(ws, SAVES, imports="import muster")
    flags, env = limit_is_near
    job = login.submit(*TWO, *flags, "train.py", env=env)
    job.says("asking ranks to save")
    job.says("about to reach its time limit")
    login.hurry(job.number)
    assert job.finish().count("attempt") == 4
    verdict = login.why()
    assert (verdict["status"], verdict["attempts"]) == ("succeeded", 2)
    (first,) = verdict["earlier_attempts"]
    assert "time limit" in first["cause"]["summary"]
    assert 0 < first["seconds"] < first["seconds"] + first["cost_seconds"] <= verdict["seconds"]
    assert len(list(ws.home.glob("runs/*"))) == 1


def test_one_task_of_an_array_is_requeued_and_stopped_without_the_others(ws, login, limit_is_near):
    script(ws, SAVES, imports="import muster")
    # The last task has the array's own id.
    last = "exec muster run -n 2 --save-ahead 1800 train.py"
    ws.write("array.sh", f'#!/bin/sh\n[ "$SLURM_ARRAY_TASK_ID" = 0 ] && exec sleep 600\n{last}\n')
    submit = "sbatch", "--parsable", "--array=0-1", "--time=30", "--requeue", "array.sh"
    array = login.run(*submit, env=limit_is_near[1]).stdout.strip()
    wait_until(lambda: login.field(f"{array}_1", "Restarts") == "1" and login.why()["waiting"])
    assert login.field(f"{array}_1", "JobId") == array
    login.muster("stop")
    assert [login.field(f"{array}_0", name) for name in ("JobState", "Restarts")] == ["RUNNING", "0"]


def test_the_waits_for_the_queue_and_for_srun_are_said_again_and_again(ws, login):
    on, muster = login.rig.on("n1"), hurried(engines__wait_notices__FIRST_NOTICE=0.2)
    pending = Live(ws, *on, *muster, "run", "--on", "slurm", "--sbatch=--hold", "show.py", name="pending")
    ws.write("prolog", "#!/bin/sh\nuntil [ -e go ]; do sleep 0.05; done\n", executable=True)
    ws.write("bin/srun", f'#!/bin/sh\nexec /usr/bin/srun --prolog={ws.path}/prolog "$@"\n', executable=True)
    salloc = *on, "salloc", "-w", "n1,n2", *muster
    job = Live(ws, *salloc, "run", "-n", "1", "show.py", env={"PATH": f"{ws.path / 'bin'}:{ws.env['PATH']}"})
    for _ in range(2):
        job.says(r"still waiting for n1, n2, after \S+: srun has not started its step there")
    job.release("go")
    job.finish()
    pending.says(r"after \S+, Slurm job \d+ is pending: it is held")
    login.leave()
    pending.finish(143)


def test_a_requeued_job_that_cannot_start_again_has_failed(ws, login, limit_is_near):
    script(ws, SAVES, imports="import muster")
    flags, env = limit_is_near
    job = login.submit(*TWO, *flags, "train.py", env=env | {"PYTHONPATH": str(ws.path / "lib")})
    job.says("about to reach its time limit")
    ws.write("lib/sitecustomize.py", "import os; os._exit(9)")
    login.hurry(job.number)
    job.finish(1)
    verdict = login.why()
    assert verdict["status"] == "failed"
    assert "ended before Muster started in it again: Slurm gives it as FAILED" in verdict["cause"]["summary"]


def test_a_job_with_a_hardware_fault_is_requeued_without_that_node(ws, login, gpu_driver):
    gpu_driver.set(count=2)
    fault = gpu_driver.statement(host="n2", gpu=0, xid=79)
    body = f"""
        if muster.attempt() > 1:
            sys.exit(print("again on", socket.gethostname()))
        if socket.gethostname() == "n2":
            time.sleep(0.3)
            {fault}
            raise RuntimeError("CUDA error")
        idle()
    """
    script(ws, body, imports="import muster, socket")
    job = login.submit(*TWO, "--max-restarts", "1", "train.py", env=gpu_driver.env)
    job.says("the requeued job will not run on n2")
    assert login.field(job.number, "ExcNodeList") == "n2"
    login.hurry(job.number)
    assert sorted(job.finish().splitlines()) == ["again on n1", "again on n3"]
    assert [each["cause"]["kind"] for each in login.why()["earlier_attempts"]] == ["hardware"]


def test_requeues_are_bounded(ws, login, limit_is_near):
    script(ws, SAVES, imports="import muster")
    flags, env = limit_is_near
    job = login.submit(*TWO, *flags, "--max-requeues", "0", "train.py", env=env)
    job.finish(138)
    assert "requeueing is turned off, by --max-requeues 0" in job.said
    assert login.field(job.number, "Restarts") == "0"


def test_a_script_that_does_not_call_should_stop_is_not_started_over(ws, login, limit_is_near):
    script(ws, "signal.signal(signal.SIGUSR1, lambda *_: sys.exit()); ready(); idle()")
    flags, env = limit_is_near
    job = login.submit(*TWO, *flags, "train.py", env=env)
    job.finish(138)
    assert "might start over" in job.said
    assert login.field(job.number, "Restarts") == "0"


def test_a_preempted_job_saves_and_comes_back(ws, login):
    script(ws, SAVES, imports="import muster")
    job = login.submit(*TWO, "train.py")
    wait_until(lambda: login.field(job.number, "Requeue") == "1")
    ws.wait_for("ready0", "ready1")
    login.run("srun", "--partition=urgent", "--nodes=3", "--exclusive", "true")
    job.says(f"Slurm preempted job {job.number}")
    login.hurry(job.number)
    job.finish()
    assert login.why()["attempts"] == 2


def test_a_preempted_script_with_no_checkpoints_stays_ended(ws, login):
    job = login.submit(*TWO, "idle.py")
    ws.wait_for("ready0", "ready1")
    login.run("srun", "--partition=urgent", "--nodes=3", "--exclusive", "true")
    job.finish(143)
    assert (login.why()["cause"]["kind"], login.why()["attempts"]) == ("preempted", 1)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [0, 1])
def test_a_preempted_trainer_saves_and_is_requeued_only_if_asked(ws, login, restarts):
    scripts.write(ws, scripts.TRAINER)
    settings = ("--env=STEPS=2000", "--env=HOLD=4", "--env=WORKERS=1", f"--max-restarts={restarts}")
    job = login.submit(*TWO, *settings, "train.py")
    ws.wait_for("ready0", "ready1")
    login.run("srun", "--partition=urgent", "--nodes=3", "--exclusive", "true")
    job.says("The trainer wrote a checkpoint at step")
    assert len(list(ws.path.glob("out/checkpoint-*/trainer_state.json"))) == 1
    if restarts:
        job.says("It will go on as the same run")
        login.muster("stop")
        job.process.wait(100)
    else:
        job.finish(143)
        assert (login.why()["cause"]["kind"], login.why()["requeued"]) == ("preempted", False)


def test_slurms_own_requeue_is_taken_back_if_ranks_did_not_save(ws, login):
    script(ws, "muster.should_stop(); ready(); idle()", imports="import muster")
    job = login.submit(*TWO, "--shutdown-timeout", "0.2", "train.py")
    wait_until(lambda: login.field(job.number, "Requeue") == "1")
    login.run("scontrol", "requeue", job.number)
    job.finish(143)
    assert "might start over" in job.said
    assert login.field(job.number, "JobState") == "CANCELLED"


@pytest.mark.slow
def test_a_job_that_runs_out_of_time_says_so(login):
    job = login.submit(*TWO, "--time", "1", "idle.py")
    job.process.wait(200)
    job.finish(143)
    assert "reached its time limit of 1m" in login.why()["cause"]["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("node", ["n2", "n3"])
@pytest.mark.root
@pytest.mark.slurm
def test_a_failed_node_is_named_whether_or_not_it_ran_the_batch_script(ws, node):
    script(ws, "ready(); idle()")
    with Rig(3) as rig:
        login = Login(ws, rig.start_slurm())
        job = login.submit(*TWO, "--sbatch=--nodelist=n2,n3", "train.py")
        ws.wait_for("ready0", "ready1")
        rig.do("off", node)
        job.process.wait(200)
        job.finish(1)
        assert login.why()["cause"]["kind"] == "host-lost"


@given(st.text("ab-", min_size=1), st.integers(0, 120), st.integers(0, 20), st.integers(1, 4))
def test_a_range_of_nodes_expands_as_written(prefix, first, more, width):
    names = [f"{prefix}{number:0{width}}" for number in range(first, first + more + 1)]
    assert parse.expand(f"x,{prefix}[{first:0{width}}-{first + more:0{width}}],y") == ["x", *names, "y"]


def test_lists_of_nodes_agree_with_scontrol(cluster):
    for nodes in ("a[08-11],b", "r[1-2]n[3,5-6]", "gpu-a100-[9-10,100]"):
        assert parse.expand(nodes) == cluster.ask("n1", "scontrol", "show", "hostnames", nodes).split()


def test_an_option_cannot_add_a_line_to_the_script():
    with pytest.raises(UsageError, match="line break"):
        batch_script(["--comment=a\nrm x"], "/", {}, ["true"])


def test_a_submitted_command_runs_once_and_its_launch_on_every_node(ws, login):
    ws.write("show.py", SHOW)
    ws.write("go.sh", "#!/bin/bash\necho began\ntorchrun --standalone --nproc-per-node 2 show.py\n", executable=True)
    lines = login.muster("exec", "--on", "slurm", *TWO, "./go.sh").stdout.splitlines()
    assert lines[0] == "began"
    assert sorted(line.split()[1:3] for line in lines[1:]) == [[rank, "4"] for rank in "0123"]
    assert len({line.split()[-1] for line in lines[1:]}) == 2
    (row,) = json.loads(login.muster("ps", "--json").stdout)
    assert (row["status"], row["ranks"], row["hosts"]) == ("succeeded", 4, 2)


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("muster srun -w n1 -n 2 --overcommit python", [1]),
        ("muster srun -w n1,n2 -N 2 python", []),  # rank 1 is on the other node, where Muster does not see it
        ("srun -w n1,n2 -N 2 muster python", [1]),
    ],
)
def test_the_tasks_of_srun_are_ranks_on_musters_node(ws, login, command, ranks):
    own_ranks.write_stand_in(ws)
    where = own_ranks.write(ws, own_ranks.TASKS.replace("time.sleep(600)", ""))
    result = login.run(*command.split(), "train.py", code=None)
    assert result.returncode
    causes = [row["cause"] for row in json.loads(login.muster("ps", "--json").stdout) if row["cause"]]
    assert [(cause["ranks"], cause["where"]) for cause in causes] == [(ranks, where)], result.stderr
