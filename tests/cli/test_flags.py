"""Each flag and variable of the three launch commands, on one machine."""

import json
import os
import re
import signal
import socket
import sys
import venv
from pathlib import Path

import pytest

ECHO = """
    import json, os, sys
    cpus = sorted(os.sched_getaffinity(0))
    print(json.dumps({**os.environ, "args": sys.argv[1:], "python": sys.executable, "cpus": cpus}))
"""
TALK = """
    import os, sys
    for stream, word in ((sys.stdout, "out"), (sys.stderr, "err")):
        print(f"{word}{os.environ['RANK']}", file=stream)
"""
WAIT = """
    import os, pathlib, signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path("signalled").touch())
    pathlib.Path("ready").touch()
    while not os.path.exists("go"):
        time.sleep(0.01)
"""
COMMANDS = ["run", "torchrun", "deepspeed"]
CPUS = sorted(os.sched_getaffinity(0))


@pytest.fixture(autouse=True)
def scripts(ws):
    ws.write("echo.py", ECHO)
    ws.write("talk.py", TALK)
    ws.write("wait.py", WAIT)


def ranks(result):
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda rank: int(rank["RANK"]))


def column(result, name):
    return [rank.get(name) for rank in ranks(result)]


def talk(text):
    return sorted(line for line in text.splitlines() if not line.startswith("muster:"))


def notices(result):
    return sorted(re.findall(r"^muster: (\S+) has no effect", result.stderr, re.MULTILINE))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_run_sets_both_tools_variables(ws):
    result = ws.muster("run", "-n", "2", "echo.py", "a")
    expected = dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_WORLD_SIZE", "CROSS_SIZE"], "1")
    expected |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "ROLE_WORLD_SIZE"], "2")
    expected |= dict.fromkeys(["GROUP_RANK", "CROSS_RANK", "TORCHELASTIC_RESTART_COUNT"], "0")
    expected |= {"OMP_NUM_THREADS": "1", "TORCHELASTIC_USE_AGENT_STORE": "True", "args": ["a"]}
    assert {name: ranks(result)[1].get(name) for name in expected} == expected
    assert len(set(column(result, "MASTER_PORT"))) == 1
    assert notices(result) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_default_is_one_rank_with_every_thread(ws, command):
    result = ws.muster(command, "echo.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert column(result, "WORLD_SIZE") == ["1"]
    assert column(result, "OMP_NUM_THREADS") == [None]


@pytest.mark.parametrize("command", COMMANDS)
def test_own_flags_work_in_every_command(ws, command):
    flags = ["-n", "3", "--cold", "--name", "mine", "--env", "A=b=c d", "--env=EMPTY=", "--env", "CARRIED"]
    result = ws.muster(command, *flags, "--shutdown-timeout", "1.5", "echo.py", env={"CARRIED": "yes", "A": "old"})
    assert [(rank["A"], rank["EMPTY"], rank["CARRIED"]) for rank in ranks(result)] == [("b=c d", "", "yes")] * 3
    assert "cold start" in result.stderr
    assert "mine" in ws.why()["run"]


def test_a_variable_that_muster_sets_itself_is_not_dropped_in_silence(ws):
    port = free_port()
    result = ws.muster("run", "--env", f"MASTER_PORT={port}", "echo.py")
    assert column(result, "MASTER_PORT") != [port]
    assert "--env MASTER_PORT has no effect on ranks" in result.stderr


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("torchrun --nproc_per_node=2", 2),
        ("torchrun --nproc 2 --nnodes 1:1 --node_rank 0 --", 2),
        ("torchrun --nproc-per-node cpu --standalone", len(CPUS)),
        ("torchrun --nproc-per-node auto --nnodes=1", len(CPUS)),
        ("deepspeed --num_accelerators 2 --num_nodes 1", 2),
        ("deepspeed --num_g=3", 3),
        ("deepspeed --num_gpus -1 --num_nodes -1", 1),
        ("run -n2", 2),
    ],
)
def test_spellings_of_a_count(ws, flags, count):
    result = ws.muster(*flags.split(), "echo.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert column(result, "WORLD_SIZE") == [str(count)] * count
    assert notices(result) == []


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("run", "script"),
        ("run missing.py", "missing.py"),
        ("run -n 0 echo.py", "-n"),
        ("run --env NOT_SET_ANYWHERE echo.py", "NOT_SET_ANYWHERE"),
        ("run --python ./nowhere echo.py", "./nowhere"),
        ("run --no-python echo.py", "./echo.py"),
        ("run -m --no-python echo", "--no-python"),
        ("run --shutdown-timeout nan echo.py", "nan"),
        ("torchrun --nproc-per-nod3 2 echo.py", "--nproc-per-node"),
        ("torchrun --rdzv x echo.py", "--rdzv-id"),
        ("torchrun --nproc-per-node gpu echo.py", "gpu"),
        ("torchrun --nproc-per-node 2 -n 3 echo.py", "--nproc-per-node"),
        ("torchrun --master-port 70000 echo.py", "70000"),
        ("torchrun --rdzv-endpoint localhost:port echo.py", "localhost:port"),
        ("torchrun --tee 4 echo.py", "--tee"),
        ("torchrun --log-dir echo.py/logs echo.py", "echo.py/logs"),
        ("deepspeed --num_gpus 1 --include localhost:0 echo.py", "--include"),
        ("deepspeed -i localhost:0 -e localhost:1 echo.py", "--exclude"),
        ("deepspeed --bind_cores_to_rank --bind_core_list 9999 echo.py", "9999"),
        ("deepspeed --bind_cores_to_rank --bind_core_list 1-0 echo.py", "1-0"),
    ],
)
def test_a_wrong_command_line_starts_nothing(ws, command, named):
    result = ws.muster(*command.split(), code=2, env={"CUDA_VISIBLE_DEVICES": ""})
    assert named in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""


def test_pet_variables_are_defaults(ws):
    port = free_port()
    env = {"PET_NPROC_PER_NODE": "2", "PET_ROLE": "a", "PET_MAX_RESTARTS": "3", "PET_MODULE": "1", "PET_NNODES": "1"}
    env |= {"PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": port, "PET_RDZV_ID": "id", "PET_STANDALONE": "0"}
    env |= {"PET_LOCAL_RANKS_FILTER": "1", "PET_MONITOR_INTERVAL": "5", "PET_LOGS_SPECS": "x", "PET_NUMA_BINDING": "x"}
    result = ws.muster("torchrun", "--role", "b", "echo", env=env)
    (rank,) = ranks(result)
    names = "RANK ROLE_NAME TORCHELASTIC_MAX_RESTARTS MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID"
    assert [rank[name] for name in names.split()] == ["1", "b", "3", "localhost", port, "id"]
    assert notices(result) == ["PET_MONITOR_INTERVAL"]


@pytest.mark.parametrize("flag", ["--nproc-per-node", "-n"])
def test_a_count_on_the_command_line_beats_the_pet_variable(ws, flag):
    assert len(ranks(ws.muster("torchrun", flag, "2", "echo.py", env={"PET_NPROC_PER_NODE": "4"}))) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("PET_STANDALONE", "yes"), ("PET_MAX_RESTARTS", "many"), ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "x")],
)
def test_a_wrong_variable_is_named(ws, name, value):
    assert name in ws.muster("torchrun", "echo.py", env={name: value}, code=2).stderr


@pytest.mark.parametrize(
    ("command", "unused"),
    [
        (
            "torchrun --monitor-interval=1 --start-method=fork --logs-specs=default --event-log-handler=null "
            "--rdzv-conf=timeout=5 --duplicate-stdout-filters=a --duplicate-stderr-filters=b",
            None,
        ),
        ("torchrun --standalone --master-port=1 --rdzv-id=a --node-rank=1", "--master-port --rdzv-id --node-rank"),
        ("torchrun --numa-binding=node", None),
        (
            "deepspeed --launcher=pdsh --launcher_args=-v --ssh_port=22 --no_ssh_check --venv_script=x "
            "--master_addr=localhost --bind_core_list=0",
            None,
        ),
    ],
)
def test_a_flag_without_meaning_gets_one_line(ws, command, unused):
    """With `unused` None, that is every flag in the command."""
    result = ws.muster(*command.split(), "echo.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert notices(result) == sorted(unused.split() if unused else re.findall(r"--[\w-]+", command))
    assert all(line.startswith("muster: ") for line in result.stderr.splitlines())
    assert len(ranks(result)) == 1


def test_a_variable_without_meaning_gets_one_line(ws):
    names = ["TORCHELASTIC_HEALTH_CHECK_PORT", "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"]
    names += ["TORCH_ELASTIC_WORKER_IDENTICAL"]
    assert notices(ws.muster("torchrun", "echo.py", env=dict.fromkeys(names, "1"))) == sorted(names)


def test_a_value_with_a_space_may_begin_with_dashes(ws):
    """argparse, and so deepspeed, takes it for a value."""
    result = ws.muster("deepspeed", "--launcher_args", "--mca btl tcp", "echo.py")
    assert notices(result) == ["--launcher_args"]


def test_where_torchruns_ranks_meet(ws):
    port = free_port()
    (rank,) = ranks(ws.muster("torchrun", "--rdzv-endpoint", f"localhost:{port}", "echo.py"))
    assert (rank["MASTER_ADDR"], rank["MASTER_PORT"], rank["TORCHELASTIC_RUN_ID"]) == ("localhost", port, "none")
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--rdzv-id=7", "--local-addr=127.0.0.2"]
    (rank,) = ranks(ws.muster("torchrun", *flags, "echo.py"))
    assert (rank["MASTER_ADDR"], rank["TORCHELASTIC_RUN_ID"]) == ("127.0.0.2", "7")
    assert int(rank["MASTER_PORT"]) > 0


def test_deepspeed_clears_an_inherited_claim_to_serve_the_store(ws):
    result = ws.muster("deepspeed", "-n", "1", "echo.py", env={"TORCHELASTIC_USE_AGENT_STORE": "True"})
    assert column(result, "TORCHELASTIC_USE_AGENT_STORE") != ["True"]


@pytest.mark.parametrize(
    ("command", "args"),
    [
        ("run -m echo a", ["a"]),
        ("run --no-python ./wrap.sh a", ["a"]),
        ("torchrun --module echo ${local_rank}", ["1"]),
        ("torchrun --no_python ./wrap.sh ${local_rank}", ["1"]),
        ("torchrun --run-path --no-python echo.py a", ["a"]),
        ("deepspeed echo.py ${local_rank}", ["--local_rank=1", "${local_rank}"]),
        ("deepspeed --module echo a", ["--local_rank=1", "a"]),
        ("deepspeed --no_python ./wrap.sh a", ["--local_rank=1", "a"]),
        ("deepspeed --no_local_rank echo.py a", ["a"]),
    ],
)
def test_kinds_of_program(ws, command, args):
    ws.write("wrap.sh", '#!/bin/sh\nexec python echo.py "$@"\n', executable=True)
    name, *rest = command.split()
    assert column(ws.muster(name, "-n", "2", *rest), "args")[1] == args


def test_arguments_travel_as_data(ws):
    args = ["I'm", "", "a b", "$HOME", "`id`", "\n", "\udcff", "--help", "--log", "--n", "x" * 100_000]
    for flags in ([], ["--cold"]):
        (rank,) = ranks(ws.muster("torchrun", *flags, "--env", "ODD=\udcfe\n", "echo.py", *args))
        assert (rank["args"], rank["ODD"]) == (args, "\udcfe\n")


def test_a_late_flag_goes_to_the_script_with_a_warning(ws):
    result = ws.muster("deepspeed", "-n", "2", "echo.py", "--hostfile=hosts", "--num_gpus", "4", "--lr", "1")
    assert column(result, "args")[1] == ["--local_rank=1", "--hostfile=hosts", "--num_gpus", "4", "--lr", "1"]
    assert re.findall(r"(--\w+) comes after echo.py", result.stderr) == ["--hostfile", "--num_gpus"]


@pytest.mark.parametrize("flags", [[], ["--cold"]])
def test_a_late_flag_that_the_script_mentions_gets_no_warning(ws, flags):
    ws.write("options.py", "class Options:\n    log_dir: str\n")
    ws.write("train.py", "import options\nFLAGS = ['--master-port']\n")
    result = ws.muster("torchrun", *flags, "train.py", "--log-dir", "a", "--master_port=1", "--standalone")
    assert re.findall(r"(\S+) comes after", result.stderr) == ["--standalone"]


def test_redirects_go_to_files_in_torchruns_layout(ws):
    flags = ["--nproc-per-node=2", "--log-dir=logs", "--rdzv-id=job", f"--master-port={free_port()}", "-r", "0:1,1:2"]
    result = ws.muster("torchrun", *flags, "talk.py")
    assert (talk(result.stdout), talk(result.stderr)) == (["out1"], ["err0"])
    (folder,) = ws.path.glob("logs/job_*/attempt_0")
    files = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.log")}
    assert files == {"0/stdout.log": "out0\n", "1/stderr.log": "err1\n"}
    assert "out0" in ws.muster("logs").stdout


def test_tee_shows_with_a_prefix_and_keeps_without(ws):
    flags = ["--nproc-per-node=3", "--log-dir=logs", "-t3", "--role=r", "--local-ranks-filter=0,2"]
    flags += ["--duplicate-stdout-filters=t2,nothing", "--duplicate-stderr-filters=err0"]
    result = ws.muster("torchrun", *flags, "talk.py")
    assert (talk(result.stdout), talk(result.stderr)) == (["[r0]:out0", "[r2]:out2"], ["[r0]:err0", "[r2]:err2"])
    (folder,) = ws.path.glob("logs/*/attempt_0")
    assert [(folder / f"{rank}/stdout.log").read_text() for rank in range(3)] == ["out0\n", "out1\n", "out2\n"]
    assert (folder / "filtered_stdout.log").read_text() == "[r2]:out2\n"
    assert (folder / "filtered_stderr.log").read_text() == "[r0]:err0\n"


def test_the_prefix_template_and_a_tee_without_a_folder(ws, tmp_path):
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank}/${local_rank} ", "TMPDIR": str(tmp_path)}
    result = ws.muster("torchrun", "--nproc-per-node=2", "--tee=1:1", "talk.py", env=env)
    assert (talk(result.stdout), talk(result.stderr)) == (["default/1/1 out1", "out0"], ["err0", "err1"])
    folder = Path(re.search(r"goes to (\S+)", result.stderr)[1])
    assert (folder / "attempt_0/1/stdout.log").read_text() == "out1\n"


def test_the_error_file_can_be_written_and_is_kept_in_the_log_folder(ws):
    ws.write("record.py", "import os\nopen(os.environ['TORCHELASTIC_ERROR_FILE'], 'x').close()\n")
    ws.muster("torchrun", "--nproc-per-node=2", "record.py")
    ws.muster("torchrun", "--nproc-per-node=2", "--log-dir=logs", "record.py")
    assert len(list(ws.path.glob("logs/*/attempt_0/[01]/error.json"))) == 2


def test_deepspeeds_log_for_each_rank(ws):
    result = ws.muster("deepspeed", "--num_gpus=2", "--enable_each_rank_log", "a/b", "talk.py")
    files = {re.fullmatch(r"\d{14}_rank(\d)\.log", path.name)[1]: path.read_text() for path in ws.path.glob("a/b/*")}
    assert {rank: talk(text) for rank, text in files.items()} == {"0": ["err0", "out0"], "1": ["err1", "out1"]}
    assert result.stdout == ""


@pytest.mark.parametrize("flag", ["-q", "--log_level=error"])
def test_a_quiet_job_shows_only_its_ranks(ws, flag):
    result = ws.muster("deepspeed", flag, "-n", "1", "talk.py")
    assert (result.stdout, result.stderr) == ("out0\n", "err0\n")


def test_the_saved_pid_stops_the_job(ws):
    job = ws.start("muster", "deepspeed", "--save_pid", "wait.py")
    ws.wait_for("ready")
    file = Path(f"/tmp/{job.pid}.deepspeed")
    assert file.read_text() == str(job.pid)
    job.terminate()
    assert job.wait(60) == 128 + signal.SIGTERM
    assert not file.exists()


def test_autotuning_is_handed_to_deepspeed(ws):
    ws.write("python", '#!/bin/sh\necho "$@"\n', executable=True)
    result = ws.muster("deepspeed", "--autotuning", "tune", "echo.py", "a", env={"PYTHON_EXEC": "./python"})
    assert result.stdout == "-m deepspeed.launcher.runner --autotuning tune echo.py a\n"


def test_a_signal_to_handle_is_passed_on(ws):
    job = ws.start("muster", "torchrun", "--signals-to-handle=SIGUSR1", "wait.py")
    ws.wait_for("ready")
    job.send_signal(signal.SIGUSR1)
    ws.wait_for("signalled")
    ws.write("go", "")
    assert job.wait(60) == 128 + signal.SIGUSR1


@pytest.mark.parametrize(("flags", "variable"), [(["--shutdown-timeout=0"], "100"), ([], "0")])
def test_the_grace_comes_from_the_flag_or_else_the_variable(ws, flags, variable):
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": variable}
    job = ws.start("muster", "torchrun", "--signals-to-handle=SIGUSR1", *flags, "wait.py", env=env)
    ws.wait_for("ready")
    job.send_signal(signal.SIGUSR1)
    assert job.wait(20) == 128 + signal.SIGUSR1  # the default grace is 30 s


@pytest.mark.integration
def test_the_file_timer_ends_only_a_rank_that_overruns(ws):
    ws.write(
        "timed.py",
        """
        import os, signal
        from torch.distributed.elastic import timer
        timer.configure(timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"], signal.SIGKILL))
        if os.environ["RANK"] == "0":
            with timer.expires(after=2, scope="released"):
                pass
        else:
            with timer.expires(after=2.5, scope="overrun"):
                signal.pause()
        signal.pause()
        """,
    )
    env = {"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}
    result = ws.muster("torchrun", "--nproc-per-node=2", "timed.py", env=env, code=128 + signal.SIGKILL, timeout=90)
    assert "'overrun'" in result.stderr
    assert "'released'" not in result.stderr
    assert ws.why()["cause"]["ranks"] == [1]


def test_the_file_timer_can_be_named(ws):
    ws.write("look.py", "import os, stat\nassert stat.S_ISFIFO(os.stat('timers/pipe').st_mode)\n")
    ws.muster(
        "torchrun", "look.py", env={"TORCHELASTIC_ENABLE_FILE_TIMER": "1", "TORCHELASTIC_TIMER_FILE": "timers/pipe"}
    )


@pytest.mark.parametrize("start", [[], ["--cold"]])
def test_each_rank_is_bound_to_its_own_cores(ws, start):
    cores = CPUS[:2]
    flags = [f"--num_gpus={len(cores)}", "--bind_cores_to_rank", "--bind_core_list", ",".join(map(str, cores))]
    result = ws.muster("deepspeed", *start, *flags, "echo.py", env={"OMP_NUM_THREADS": "7"})
    assert column(result, "cpus") == [[core] for core in cores]
    assert column(result, "OMP_NUM_THREADS") == ["1"] * len(cores)


def test_without_a_list_the_cores_are_those_allowed(ws):
    result = ws.muster(
        "deepspeed", "-n1", "--bind_cores_to_rank", "echo.py", preexec_fn=lambda: os.sched_setaffinity(0, CPUS[-1:])
    )
    assert (column(result, "cpus"), column(result, "OMP_NUM_THREADS")) == ([CPUS[-1:]], ["1"])


@pytest.mark.parametrize(
    ("command", "port_flag"), [("run", None), ("torchrun", "--master-port"), ("deepspeed", "--master_port")]
)
@pytest.mark.integration
def test_two_jobs_at_once_share_nothing(ws, command, port_flag):
    """Both have met at their store before either goes on, and both ask for the same port and name."""
    ws.write(
        "meet.py",
        """
        import os, pathlib, sys, time
        import torch
        import torch.distributed as dist
        dist.init_process_group("gloo")
        pathlib.Path(sys.argv[-1]).touch()
        while not (os.path.exists("1") and os.path.exists("10")):
            time.sleep(0.01)
        total = torch.tensor(int(sys.argv[-1]))
        dist.all_reduce(total)
        print(total.item(), os.environ["MASTER_PORT"])
        dist.destroy_process_group()
        """,
    )
    flags = ["-n", "2", "--name", "same", *([port_flag, free_port()] if port_flag else [])]
    jobs = [ws.start("muster", command, *flags, "meet.py", number) for number in ("1", "10")]
    first, second = (job.communicate(timeout=120)[0].split() for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0]
    assert (first[::2], second[::2]) == (["2", "2"], ["20", "20"])
    assert first[1] != second[1]
    assert len(list(ws.home.glob("runs/*same*"))) == 2


@pytest.mark.parametrize("command", ["torchrun", "deepspeed"])
def test_a_port_that_is_taken_is_replaced_with_a_notice(ws, command):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        result = ws.muster(command, "-n", "1", "--master_port", port, "echo.py")
    (chosen,) = column(result, "MASTER_PORT")
    assert chosen != port
    assert f"MASTER_PORT {port} is in use; using MASTER_PORT={chosen}" in result.stderr


@pytest.mark.parametrize("flags", ["run", "run --cold", "torchrun --log-dir=logs", "deepspeed"])
def test_restarts_start_every_rank_again_until_they_are_spent(ws, flags):
    ws.write(
        "flaky.py",
        """
        import os, pathlib, sys, time
        mine, other = (pathlib.Path(name) for name in ("01" if os.environ["RANK"] == "0" else "10"))
        with mine.open("a") as file:
            file.write(os.environ.get("TORCHELASTIC_RESTART_COUNT", "-"))
        while not other.exists() or len(other.read_text()) < len(mine.read_text()):
            time.sleep(0.01)
        sys.exit(7 if mine.name == "1" and len(mine.read_text()) < int(sys.argv[-1]) else 0)
        """,
    )
    for succeeds_on, code in (("3", 0), ("4", 7)):
        ws.muster(*flags.split(), "-n", "2", "--max-restarts", "2", "flaky.py", succeeds_on, code=code)
        assert ws.why()["attempts"] == 3
        for name in "01":
            assert (ws.path / name).read_text() == ("---" if flags == "deepspeed" else "012")
            (ws.path / name).unlink()
    assert len(list(ws.path.glob("logs/*/attempt_2/1"))) == (2 if "logs" in flags else 0)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return str(folder / "bin" / "python")


@pytest.mark.parametrize("flags", ["run", "run --cold", "torchrun", "deepspeed"])
def test_the_ranks_python_need_not_have_muster(ws, bare_python, flags):
    ws.write(
        "bare.py",
        """
        import importlib.util, sys
        import muster
        print(sys.executable, bool(muster.__version__), importlib.util.find_spec("psutil"))
        raise KeyError("mine")
        """,
    )
    result = ws.muster(*flags.split(), "-n1", "--python", bare_python, "bare.py", env={"PYTHON_EXEC": "no"}, code=1)
    assert result.stdout == f"{bare_python} True None\n"
    assert ws.why()["cause"]["where"] == "bare.py:4"


def test_python_exec_names_the_ranks_python_and_path_does_not(ws, bare_python):
    assert column(ws.muster("torchrun", "echo.py", env={"PYTHON_EXEC": bare_python}), "python") == [bare_python]
    path = os.pathsep.join([os.path.dirname(bare_python), ws.env["PATH"]])
    (python,) = column(ws.muster("torchrun", "echo.py", env={"PATH": path}), "python")
    assert Path(python).parent == Path(sys.executable).parent


def test_python_exec_may_be_a_wrapper_that_acts_for_each_rank(ws):
    ws.write("wrapper", '#!/bin/sh\nWRAPPED=$RANK exec python "$@"\n', executable=True)
    result = ws.muster("torchrun", "--nproc-per-node=2", "echo.py", env={"PYTHON_EXEC": "./wrapper"})
    assert column(result, "WRAPPED") == ["0", "1"]
    assert "cold start" in result.stderr
