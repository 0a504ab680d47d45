"""`muster COMMAND`: the command runs once, as it would without Muster, and Muster takes over where it starts ranks."""

import json
import os
import signal
import venv

import pytest

from tests.support.harness import BIN, Live, wait_until
from tests.support.steps import script

pytestmark = pytest.mark.integration

SHOW = """
    import json, os, sys
    print(json.dumps({"args": sys.argv[1:], "python": sys.executable, "path": sys.path, **os.environ}))
"""
OTHERS = ("MUSTER_HOME", "MUSTER_TOKEN", "MUSTER_TASK_SECRETS")
FAILS = """
    import os, time
    if os.environ["RANK"] == "1":
        raise ValueError("bad batch")
    time.sleep(600)
"""
FAILS_ONCE = """
    import os, sys
    print("rank", os.environ["RANK"], "of attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
    sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1")
"""


@pytest.fixture(autouse=True)
def scripts(ws):
    ws.write("show.py", SHOW)
    ws.write("fails.py", FAILS)


def shell(ws, text, interpreter="/bin/bash"):
    ws.write("go.sh", f"#!{interpreter}\n{text}\n", executable=True)
    return "./go.sh"


def ranks(result):
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda env: int(env["RANK"]))


def traces(env):
    """The variables in which a rank can see Muster's interception."""
    named = [name for name in env if name.startswith(("MUSTER_", "BASH_FUNC_")) and name not in OTHERS]
    return named + [
        name
        for name in ("PATH", "PYTHONPATH", "BASH_ENV")
        if "/tmp/muster-" in env.get(name, "") or "takeover" in env.get(name, "")
    ]


@pytest.mark.parametrize(
    "line",
    [
        "torchrun --nproc-per-node 2",
        "exec env A=1 timeout 100 torchrun --standalone --nproc_per_node=2",
        f"{BIN}/torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint localhost:0",
        "export PYTHONPATH=.; exec torchrun --nproc-per-node 2",
        "PYTHONPATH=. python3 -u -m torch.distributed.run --nproc-per-node 2",
        "$(which python) -mtorch.distributed.launch --use-env --nproc-per-node 2",
        "unset PYTHONPATH; deepspeed --num_gpus 2 --no_local_rank",
        "python -m deepspeed.launcher.runner --include localhost:0,1 --no_local_rank",
    ],
)
def test_a_launch_is_taken_over_however_it_is_reached(ws, line):
    result = ws.muster(shell(ws, f'{line} show.py "$@"', "/bin/sh"), "a b", "", "$HOME")
    assert [(env["RANK"], env["args"], traces(env)) for env in ranks(result)] == [
        (rank, ["a b", "", "$HOME"], []) for rank in "01"
    ]
    said = result.stderr.splitlines()
    assert said[0].endswith("-go: ./go.sh")
    assert said[1] == "muster: show.py on 2 ranks"
    assert [line for line in said if "succeeded" in line or "no effect" in line] == said[-1:]


def test_the_old_launcher_gives_each_rank_its_argument(ws):
    result = ws.muster("python", "-m", "torch.distributed.launch", "--nproc_per_node", "2", "show.py", "x")
    assert [env["args"] for env in ranks(result)] == [["--local-rank=0", "x"], ["--local-rank=1", "x"]]


@pytest.mark.parametrize("change", ["", "export PYTHONPATH=lib;", "PYTHONPATH=lib"])
def test_an_activated_environments_launcher_is_taken_over_with_its_python(ws, change):
    venv.create(ws.path / "env", symlinks=True)
    python = ws.path / "env/bin/python"
    ws.write("env/bin/torchrun", f"#!{python}\nfrom torch.distributed.run import main\nmain()\n", executable=True)
    (env,) = ranks(ws.muster(shell(ws, f"source env/bin/activate\n{change} torchrun show.py")))
    assert (env["python"], env.get("PYTHONPATH"), traces(env)) == (str(python), "lib" if change else None, [])


def test_bash_behaves_as_it_would_in_a_script_that_sets_pythonpath(ws):
    ws.write("startup.sh", "greet() { echo hello; }\n")
    text = """
        export PYTHONPATH=lib
        greet; echo "$_ $- $SHELLOPTS"
        false | true; echo "${PIPESTATUS[@]}"
        false; echo $?
        set -eux
        unset PYTHONPATH
        bash -c greet
    """
    command, env = shell(ws, text), {"BASH_ENV": str(ws.path / "startup.sh")}
    plain, ours = ws.run(command, env=env), ws.muster(command, env=env)
    assert ours.stdout == plain.stdout
    assert ours.stderr.splitlines()[1:-1] == plain.stderr.splitlines()


def test_a_script_that_reads_pythonpath_gets_its_own_value(ws):
    ws.write("env.sh", 'export PYTHONPATH=${PYTHONPATH:-lib}\necho "sourced $PYTHONPATH"\n')
    text = """
        set -eu
        show() { echo "${PYTHONPATH-unset}"; }
        show; (show); echo "$(show)"
        [ -z "${PYTHONPATH:-}" ] && echo empty
        export PYTHONPATH=one${PYTHONPATH:+:$PYTHONPATH}; true; show
        unset PYTHONPATH; true; . ./env.sh
        export PYTHONPATH=""; true; echo "[$PYTHONPATH]"
        export PYTHONPATH=two:$PYTHONPATH; true; printenv PYTHONPATH
        PYTHONPATH=$PWD; true; cd $PYTHONPATH; bash -c 'echo $PYTHONPATH'
        [[ ab =~ a(b) ]]; PYTHONPATH=. cat /dev/null; echo "${BASH_REMATCH[1]}"
        inner() { return 3; }
        outer() { trap 'echo returned' RETURN; inner || echo $?; }
        outer
        readonly PYTHONPATH; true; echo survived
    """
    assert ws.muster(shell(ws, text)).stdout == ws.run("./go.sh").stdout


def test_a_task_that_reads_pythonpath_gets_its_own_value(ws):
    ws.write("task.yaml", "run: |\n  export PYTHONPATH=${PYTHONPATH:-$PWD}\n  env torchrun $PYTHONPATH/show.py\n")
    (env,) = ranks(ws.muster("run", "task.yaml"))
    assert (env["PYTHONPATH"], traces(env)) == (str(ws.path), [])


def test_a_launch_is_taken_over_wherever_a_script_replaces_pythonpath(ws):
    ws.write("env.sh", f"export PATH={BIN}:$PWD/new:$PATH PYTHONPATH=lib\n")
    ws.write("new/train-cli", f'#!/bin/sh\nexec {BIN}/torchrun "$@"\n', executable=True)
    text = """
        . ./env.sh
        torchrun show.py
        train() { export PYTHONPATH=lib; train-cli show.py; }; train
        (export PYTHONPATH=lib; train-cli show.py) | cat
        bash -c 'export PYTHONPATH=lib; train-cli show.py'
        A="b c" PYTHONPATH=lib train-cli show.py
        PYTHONPATH=lib bash -c 'exec bash -c "exec bash -c \\"$PWD/new/train-cli show.py\\""'
    """
    result = ws.muster(shell(ws, text))
    assert [(env["PYTHONPATH"], traces(env)) for env in ranks(result)] == [("lib", [])] * 6
    assert result.stderr.count("muster: show.py on 1 rank") == 6


def test_a_taken_over_script_may_have_flags_that_are_named_like_musters(ws):
    assert "warning" not in ws.muster(shell(ws, "torchrun show.py --name first --time 3")).stderr


@pytest.mark.parametrize(
    ("then", "code"),
    [("kill -KILL $!", 137), ("torchrun --no-python true; kill $!", 0), ("torchrun --no-python false; kill $!", 1)],
)
def test_a_launch_that_was_ended_counts_unless_a_later_one_has_run(ws, then, code):
    script(ws, "ready()\nidle()")
    ws.muster(shell(ws, f"torchrun train.py &\nuntil [ -e ready0 ]; do sleep 0.05; done\n{then}\nwait"), code=code)


def test_the_only_process_of_accelerate_is_blamed_for_its_own_error(ws):
    ws.write("lib/accelerate/__init__.py", "")
    ws.write("lib/accelerate/commands/__init__.py", "")
    launch = "import subprocess, sys\nsubprocess.run([sys.executable, *sys.argv[1:]], check=True)\n"
    ws.write("lib/accelerate/commands/launch.py", launch)
    ws.muster("python", "-m", "accelerate.commands.launch", "fails.py", env={"PYTHONPATH": "lib", "RANK": "1"}, code=1)
    assert ws.why()["cause"]["where"] == "fails.py:3"


def test_ctrl_c_ends_a_sweep_and_is_announced_once(ws):
    script(ws, "ready()\nidle()")
    job = Live(ws, "muster", shell(ws, "for rate in 1 2; do echo $rate; torchrun train.py; done"))
    ws.wait_for("ready0")
    wait_until(lambda: ws.muster("stacks", code=None).returncode == 0)
    job.process.send_signal(signal.SIGINT)
    assert job.finish(130) == "1\n"
    assert job.said.count("stopping on SIGINT") == 1


def test_the_command_keeps_its_input_descriptors_shell_rules_and_exit_code(ws):
    ws.write("bare.sh", 'false\nfalse | cat\ncat - "$1"\nexit 7\n', executable=True)
    result = ws.run("bash", "-c", "muster ./bare.sh <(echo there)", input="here\n")
    assert (result.returncode, result.stdout) == (7, "here\nthere\n")
    assert "the command exited with code 7" in result.stderr
    assert ws.why()["exit_code"] == 7


def test_a_command_sees_the_programs_and_python_that_it_would_have(ws):
    ws.write("custom/sitecustomize.py", "import os\nos.environ['CUSTOMIZED'] = 'yes'\n")
    probe = "import os, sys; print(os.environ.get('CUSTOMIZED'), sys.executable, sys.path)"
    text = f"""
        command -v llamafactory-cli || echo absent
        which python
        helper() {{ echo helped; }}; export -f helper
        python -c 'import subprocess; subprocess.run(["bash", "-c", "helper"])'
        python -c "{probe}"
        PYTHONPATH=custom:$PYTHONPATH python -c "{probe}"
        PYTHONPATH=$PYTHONPATH:custom python -c "{probe}"
        PYTHONPATH=custom python -c "{probe}"
    """
    assert ws.muster(shell(ws, text)).stdout == ws.run("./go.sh").stdout


def test_a_version_managers_shim_does_not_loop(ws):
    ws.write(
        "manager/python", '#!/bin/bash\nexec "$(PATH=${PATH/$PWD\\/manager:/}; type -P python)" "$@"\n', executable=True
    )
    env = {"PATH": f"{ws.path}/manager:{ws.env['PATH']}"}
    assert ws.muster("python", "-c", "print('ran')", env=env, timeout=30).stdout == "ran\n"


def test_the_verdict_is_the_launchs_in_every_view(ws):
    result = ws.muster(shell(ws, "echo before\ntorchrun --nproc-per-node 2 fails.py || true\necho after"), code=1)
    assert result.stdout == "before\nafter\n"
    assert (result.stderr.count("job failed"), result.stderr.count("Traceback"), "task" in result.stderr) == (
        1,
        1,
        False,
    )
    verdict = ws.why()
    assert (verdict["cause"]["ranks"], verdict["cause"]["where"]) == ([1], "fails.py:3")
    assert ws.why("fails") == verdict
    assert [(row["run"], row["ranks"]) for row in json.loads(ws.muster("ps", "--json").stdout)] == [(verdict["run"], 2)]
    assert f"muster logs {verdict['run']} --rank 1" in result.stderr
    assert "bad batch" in ws.muster("logs", verdict["run"], "--rank", "1").stdout
    assert ws.muster("logs", "--rank", "0").stdout == ""
    assert "before\n" in ws.muster("logs").stdout


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("torchrun --no-python false || torchrun --no-python true", 0),
        ("torchrun --no-python true; torchrun --no-python sh -c 'exit 5'; true", 5),
        ("torchrun --no-python false || exit 9", 9),
        ("torchrun missing.py; true", 2),
    ],
)
def test_the_exit_code_is_the_commands_unless_its_last_launch_failed(ws, text, code):
    ws.muster(shell(ws, text), code=code)
    assert ws.why()["exit_code"] == code


def test_musters_flags_reach_each_launch_and_the_command_runs_once(ws):
    ws.write("once.py", FAILS_ONCE)
    command = shell(ws, "echo began\ntorchrun --nproc-per-node 1 --max-restarts 0 once.py")
    result = ws.muster("exec", "--max-restarts", "2", "-n", "2", "--cold", "--name", "mine", "--", command)
    assert (result.stdout.count("began"), result.stdout.count("of attempt 1")) == (1, 2)
    assert "--cold was given" in result.stderr
    ws.muster("report", "--output", "page.html")
    assert "attempt 1" in (ws.path / "page.html").read_text().lower()
    verdict = ws.why("mine")
    assert (verdict["attempts"], [each["cause"]["ranks"] for each in verdict["earlier_attempts"]]) == (2, [[1]])


def test_musters_choice_of_devices_holds_for_a_launch_that_gives_a_count(ws):
    result = ws.muster("exec", "--include", "localhost:2,3", "deepspeed", "--num_gpus", "2", "show.py")
    assert [env["CUDA_VISIBLE_DEVICES"] for env in ranks(result)] == ["2,3", "2,3"]


def test_a_flag_that_no_launch_took_is_named(ws):
    assert "--max-restarts had no effect" in ws.muster("exec", "--max-restarts", "1", "true").stderr


def test_a_live_launch_answers_for_its_command(ws):
    body = """
        muster.progress(7)
        muster.should_stop()
        wait("go")
        while not muster.should_stop():
            muster.progress(9)
            time.sleep(0.02)
        print("saved")
    """
    script(ws, body, imports="import muster")
    job = Live(ws, "muster", "exec", "--hang-warn", "1", shell(ws, "torchrun --nproc-per-node 2 train.py"))
    wait_until(lambda: (ws.home / "runs").exists() and "no progress" in job.said and ws.why()["cause"])
    assert [rank["step"] for rank in json.loads(ws.muster("stacks", "--json").stdout)] == [7, 7]
    job.release("go")
    job.says("moving again")
    ws.muster("stop")
    assert job.finish(143) == "saved\nsaved\n"
    assert (job.said.count("no progress"), job.said.count("job stopped")) == (1, 1)


def test_accelerate_is_taken_over_in_its_own_process(ws):
    ws.write(
        "both.py",
        'import os\nprint(os.environ["ACCELERATE_MIXED_PRECISION"], "MUSTER_TASK" in os.environ)\n' + "if 1:" + FAILS,
    )
    flags = "--multi_gpu", "--num_processes", "2", "--mixed_precision", "bf16", "--main_process_port", "0"
    result = ws.muster("accelerate", "launch", *flags, "both.py", code=1)
    assert "bf16 False" in result.stdout
    assert (result.stderr.count("Traceback"), "ChildFailedError" in result.stderr) == (1, False)
    assert (ws.why()["cause"]["ranks"], ws.why()["cause"]["where"]) == ([1], "both.py:6")


def test_elastic_launch_returns_raises_and_stops_as_torchs_does(ws):
    script(ws, "ready()\nidle()")
    launcher = """
        import sys
        from torch.distributed.elastic.multiprocessing.api import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch

        config = LaunchConfig(1, 1, 2, rdzv_backend="c10d", rdzv_endpoint="localhost:0", max_restarts=0)
        launch = elastic_launch(config, sys.executable)
        print(launch("-c", "pass"))
        try:
            launch("-u", "fails.py")
        except ChildFailedError as error:
            print("failed", list(error.failures))
        try:
            launch("train.py")
        except SignalException as error:
            print("stopped", error.sigval.name)
    """
    ws.write("launcher.py", launcher)
    job = Live(ws, "muster", "python", "launcher.py")
    ws.wait_for("ready0", "ready1")
    job.process.send_signal(signal.SIGINT)
    assert job.finish(130) == "{0: None, 1: None}\nfailed [1]\nstopped SIGINT\n"
    assert "muster: train.py on 2 ranks" in job.said


@pytest.fixture
def original(ws):
    """A stand-in for torch's launcher, which only says that it ran."""
    ws.write("lib/torch/__init__.py", "")
    ws.write(
        "lib/torch/distributed/run.py",
        "import sys\ndef run(): ...\ndef main():\n    print('original', *sys.argv[1:])\n",
    )
    ws.env["PYTHONPATH"] = str(ws.path / "lib")


@pytest.mark.parametrize("flags", ["--nnodes 2 --rdzv-backend etcd", "--from-a-later-torch", "--logs-specs mine"])
def test_what_muster_cannot_honour_is_left_to_the_original(ws, original, flags):
    result = ws.muster(shell(ws, f"torchrun {flags} show.py"))
    assert result.stdout == f"original {flags} show.py\n"
    assert result.stderr.count("leaving this launch to torchrun") == 1


def test_a_task_takes_over_behind_exec_but_not_behind_command(ws, original):
    ws.write("task.yaml", "run: |\n  command torchrun a\n  timeout 100 torchrun show.py\n  exec env torchrun show.py\n")
    first, *others = ws.muster("run", "task.yaml").stdout.splitlines()
    assert first == "original a"
    assert [(env["RANK"], traces(env)) for env in map(json.loads, others)] == [("0", [])] * 2


def test_a_launch_in_the_background_is_waited_for(ws):
    ws.write("slow.py", "import time\ntime.sleep(2.5)\nraise ValueError('late')\n")
    ws.muster("exec", "--shutdown-timeout", "1", shell(ws, "nohup torchrun slow.py >log 2>&1 &"), code=1)
    assert ws.why()["cause"]["where"] == "slow.py:3"


def test_what_a_command_leaves_running_is_named_and_ended(ws):
    assert "sleep" in ws.muster("exec", "--shutdown-timeout", "1", shell(ws, "sleep 600 &")).stderr
    assert not ws.processes()


@pytest.mark.parametrize(
    "launch", ["torchrun --standalone --nnodes 1 --nproc-per-node 2", "deepspeed -i localhost:0,1"]
)
def test_a_one_host_launch_runs_on_each_host_with_the_commands_variables(ws, rig, launch):
    ws.write("hosts", "n1 slots=4\nn2 slots=4\n")
    command = shell(ws, f"echo began >>count\nexport RATE=3 KEY=$KEY-x\nmkdir sub; cd sub\n{launch} ../show.py")
    result = ws.run(*rig.on("n1"), "muster", "exec", "--hostfile", "hosts", "--env", "KEY=hush", "--", command)
    assert result.returncode == 0, result.stderr
    assert [(env["LOCAL_RANK"], env["RATE"], env["KEY"], traces(env)) for env in ranks(result)] == [
        (rank, "3", "hush-x", []) for rank in "0101"
    ]
    assert (ws.path / "count").read_text() == "began\n"
    assert not [path for path in ws.home.rglob("events.jsonl") if "hush" in path.read_text()]


@pytest.mark.parametrize(
    "launch", ["torchrun --nnodes 2 --master-addr $MASTER_ADDR", "deepspeed --include localhost --no_local_rank"]
)
def test_a_wrappers_own_idea_of_its_hosts_gives_way(ws, rig, launch):
    command = shell(ws, f"export MASTER_ADDR=localhost WORLD_SIZE=1 RANK=0\n{launch} show.py")
    result = ws.run(*rig.on("n1"), "muster", "exec", "--hosts", "n1:1,n2:1", command)
    assert [(env["RANK"], env["MASTER_ADDR"]) for env in ranks(result)] == [(rank, "10.77.0.1") for rank in "01"]
    assert "warning" not in result.stderr


def test_on_skypilots_nodes_the_launches_join(ws):
    env = {"MUSTER_SUBMITTED": "sky", "SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.1"}
    env["SKYPILOT_TASK_ID"] = ws.mark
    command = "muster", shell(ws, "torchrun --nproc-per-node 2 show.py")
    second = ws.start(*command, env=env | {"SKYPILOT_NODE_RANK": "1"})
    first = ws.run(*command, env=env | {"SKYPILOT_NODE_RANK": "0"})
    first.stdout += second.communicate(timeout=60)[0]
    assert [(env["RANK"], env["WORLD_SIZE"]) for env in ranks(first)] == [(rank, "4") for rank in "0123"]


@pytest.mark.parametrize("inside", ["torchrun --nproc-per-node 2", "accelerate launch", "muster run"])
def test_a_launcher_inside_several_ranks_says_what_to_type(ws, inside):
    result = ws.muster("run", "-n", "2", "--no-python", shell(ws, f"{inside} show.py"), code=2)
    assert result.stdout.count('"RANK": "0"') <= 1  # rank 0's launch may be quicker than rank 1's refusal
    assert "`muster ./go.sh`" in result.stderr.partition("job failed")[2]


def test_the_prefix_template_takes_the_hosts_name(ws):
    flags = "--tee", "1", "--log-line-prefix-template", "${hostname}:${rank}: "
    assert ws.muster("torchrun", *flags, "--no-python", "echo", "hi").stdout == f"{os.uname().nodename}:0: hi\n"


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("run --config_file a.yaml show.py", "`muster accelerate launch --config_file"),
        ("run --master_port 1 show.py", "`muster torchrun --master_port"),
        ("run --nproc_per_node 2 show.py", "-n N"),
        ("run torchrun show.py", "`muster torchrun"),
        ("run go.sh", "`muster ./go.sh`"),
        ("run -m muster.recipes.absent", "dpo, pretrain, reward, sft, summarize"),
        ("run mpirun -np 2 python show.py", "`muster mpirun"),
        ("run python show.py", "`muster python"),
        ("run -n 2 -m torch.distributed.run show.py", "`muster python -m torch.distributed.run"),
        ("exec --master_port 1 ./go.sh", "after `torchrun` in the command"),
        ("acelerate launch show.py", "`muster accelerate`"),
        ("status", "`muster ps`"),
        ("stakcs", "`muster stacks`"),
        ("show.py", "`muster run show.py`"),
        ("go.sh", "`muster ./go.sh`"),
        ("--hosts a,b ./go.sh", "`muster exec FLAGS"),
        ("exec RATE=1 ./go.sh", "variables before `muster`"),
        ("exec --spares 1 ./go.sh", "--hosts"),
        ("exec", "name the command"),
    ],
)
def test_a_hint_says_what_to_type(ws, typed, hint):
    shell(ws, "touch ran")
    assert hint in ws.muster(*typed.split(), code=2).stderr
    assert not (ws.path / "ran").exists()
