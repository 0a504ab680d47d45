"""SkyPilot task files. A failure is never reported as success, and a failure that the script handles is none."""

import json
import os
import sys
import textwrap
import venv

import psutil
import pytest

from muster.errors import UsageError
from muster.job.devices import Share
from muster.job.model import Job, Program, Script
from muster.job.plan import Placement
from muster.tasks.parse import read_task
from muster.tasks.runner import TaskRunner
from muster.tasks.shell_lint import version_redirections
from tests.support.harness import Live, wait_until
from tests.support.steps import finish, pid_in, script

# A script, its exit code, and the line to blame.
BASH = [
    ("if false | cat; then\n for x in 1; do\n echo a | cat\n done\nfi", 0, 0),
    ("false | cat || true\nfalse | cat\necho", 1, 2),
    ("false \\\n | cat\necho", 1, 1),
    ("false |\n cat\necho", 1, 1),
    ("set -o pipefail\nyes | head -1\nfalse | cat\nrc=$?", 0, 0),
    ("false | while read a; do\n echo\ndone\necho", 1, 1),
    ("(\n false\n) 2>&1 | cat\necho", 1, 2),
    ('false 2>&1 | tee "a b" >/dev/null; echo x', 1, 1),
    ("case a in\n a|b) echo ;;\nesac", 0, 0),
    ("x=$(echo a | cat)\necho", 0, 0),
    ("if false | cat; then\n case a in\n a|b) echo;;\n esac\nfi", 0, 0),
    ("false <<E | cat\nit's\nE\nfalse | cat\necho 'a'", 1, 1),
    ("cat <<E\nit's\nE\nfalse | cat\necho 'a'", 1, 4),
    ("false | cat\nexit 0", 1, 1),
    ("false\necho no", 1, 1),
    ("echo a\nfalse", 1, 2),
    ("false | tee /dev/null\necho no", 1, 1),
    ("true\n(exit 3) | cat", 3, 2),
    ("false\nif [ $? -ne 0 ]; then echo h; fi", 0, 0),
    ("yes | head -1\necho ok", 0, 0),
    ("if seq 1000000 | grep -q 1; then echo y; else exit 9; fi", 0, 0),
    ("if false | cat; then :; fi; echo", 0, 0),
    ("false | cat || true\necho", 0, 0),
    ("false || true", 0, 0),
    ("false && echo x\necho ok", 0, 0),
    ("f() {\n false\n echo no\n}\nf\necho", 1, 2),
    ("f() {\n false\n}\nf\nrc=$?\necho $rc", 0, 0),
    ("f() {\n return 4\n}\nf\necho", 4, 4),
    ("(\nfalse\necho no\n)\necho", 1, 2),
    ("( false )\nrc=$?", 0, 0),
    ("( false | cat )\necho", 1, 1),
    ("n=$(ls /nope 2>/dev/null | wc -l)\necho $n", 0, 0),
    ("n=$(false)\necho", 1, 1),
    ("echo a\nexit 7", 7, 2),
    ("false\nexit 0", 1, 1),
    ("false\nexit $?", 1, 2),
    ("set -euo pipefail\nfalse | cat\necho", 1, 2),
    ("set -eu\necho ok", 0, 0),
    ("false | cat\nr=${PIPESTATUS[0]}\n[ $r = 1 ]\necho", 0, 0),
    ("false | cat\necho ${PIPESTATUS[0]} | cat\necho", 0, 0),
    ("false &\nwait\necho", 1, 2),
    ("sleep 5 &\nkill $!\nwait", 0, 0),
    ("false &\nwait $! || true\nwait", 0, 0),
    ("for i in 1 2; do\n [ $i = 2 ] | cat\ndone", 1, 2),
    ("for i in 1 2; do\n [ $i = 2 ]\ndone", 1, 2),
    ("true | cat\nfalse | cat\necho", 1, 2),
    ("trap 'echo bye' EXIT\nfalse | cat", 1, 2),
    ("nosuchcmd\necho", 127, 1),
    ("echo 'false; g() { false; true; }; true' > l.sh\nsource l.sh\ng\necho", 0, 0),
    ("echo false > l.sh\nsource l.sh\necho", 1, 2),
    ("mkdir -p dd\ncd $_", 0, 0),
    ("! true\necho", 0, 0),
    ("[ a = b ] && echo x", 0, 0),
    ("[ a = b ]", 1, 1),
    ("[ a = a ] && false", 1, 1),
    ("R=$(date)\nfor s in 1; do false; echo no; done | cat", 1, 2),
    ("x=$(\nfalse | cat\necho a\n)\necho", 0, 0),
    ("false | cat || exit 1", 1, 1),
    ("trap 'echo err $?' ERR\nfalse\necho no", 1, 2),
    ("set +e\nfalse\nfalse | cat\nset -e\necho", 0, 0),
    ("set +e\nset -e\nfalse\necho no", 1, 3),
    ("i=0\n((i++))\nread -r -d '' X <<E\na\nE\necho", 0, 0),
    ("i=0\nwhile [ $i -lt 2 ]; do i=$((i+1)); done", 0, 0),
    ("false | cat && echo ok\necho", 1, 1),
    ("{ false; echo no; } | tee /dev/null\necho", 1, 1),
    ("f() { false; echo in; }\nif f; then echo y; fi", 0, 0),
    ("false\n# c\n\ncase $? in 1) echo one;; esac", 0, 0),
    ("false\n(( $? )) && echo x\necho", 0, 0),
    ("cat <<EOF\nhi\nEOF", 0, 0),
    ("false | cat\nif [ $? -ne 0 ]; then exit 5; fi\necho", 1, 1),
    ("false | cat\nx=1\n", 1, 1),
    ("f() { false; return; }\nf || true", 0, 0),
    ("f() { false; }\nf\necho", 1, 1),
    ("seq 3 | while read a; do echo $a; done", 0, 0),
    ("true\nsleep 0 &\necho\nwait", 0, 0),
    ("false\nf() { :; }\necho", 1, 1),
    ("echo 1 | cat\nfalse | cat | cat", 1, 2),
    ("if false | cat; then\n :\nfi\nfalse | cat\necho", 1, 4),
    ("false | cat || true\nsleep 0 &\necho\nwait", 0, 0),
]


@pytest.mark.parametrize(("text", "code", "line"), BASH)
def test_which_command_failed(ws, text, code, line):
    stage = Script("run", text, None)
    job = Job(Program("executable", "task.yaml"), str(ws.path))
    runner = TaskRunner(job, stage, str(ws.home), Share(1, None), ())
    result = ws.run(*runner.begin(Placement(1, 0, 1, 0, 1)), timeout=60)
    assert (result.returncode, runner.failed_line(result.returncode).line) == (code, line)
    assert "no\n" not in result.stdout


@pytest.mark.parametrize(
    ("text", "line", "facts"),
    [
        ("name: a\nnum_node: 2\nrun: a", 2, ["'num_nodes'"]),
        ("run: a\nresources:\n  cpus: 4\n  acelerators: A100", 4, ["'accelerators'"]),
        ("run: a\n\nrun: b", 3, ["twice"]),
        ("run: a\nnum_nodes: two", 2, ["'two'"]),
        ("run: a\nnum_nodes: 0", 2, ["num_nodes"]),
        ("name: a\nrun:\n  - a", 3, ["run"]),
        ("run: a\nenvs:\n  - A=1", 3, ["envs"]),
        ("run: a\nenvs:\n  A-B: 1", 3, ["A-B"]),
        ("run: a\nsecrets:\n  KEY: private: x", 3, ["YAML"]),
        ("run: a\nworkdir:\n  url: x", 3, ["workdir"]),
        ("name: a", 1, ["run"]),
        ("- a", 1, ["mapping"]),
    ],
)
def test_an_error_has_its_line(ws, text, line, facts):
    with pytest.raises(UsageError) as caught:
        read_task(str(ws.write("task.yaml", text)))
    told = f"{caught.value} {caught.value.hint}".partition("task.yaml")[2]
    assert told.startswith(f":{line}:")
    assert all(fact in told for fact in facts)
    assert "private" not in told


@pytest.mark.parametrize("data", [b"", b"\xff\xfe\x00", b"run: a\n---\nrun: b", b"[" * 5000, b"run: &a [*a]"])
def test_what_is_not_a_task_is_refused_in_words(ws, data):
    ws.write("task.yaml", data)
    stderr = ws.muster("run", "task.yaml", code=2).stderr
    assert "task.yaml" in stderr
    assert "Traceback" not in stderr


def test_values_stay_as_written_and_idle_keys_are_named(ws):
    text = """
        resources: {accelerators: "A100:4", use_spot: true}
        service: {}
        file_mounts: {/data: "s3://bucket"}
        envs: {TIME: 12:30:00, FLAG: no, RATE: 1e-4, CODE: 007}
        run: a
    """
    task = read_task(str(ws.write("task.yaml", text)))
    assert task.envs == {"TIME": "12:30:00", "FLAG": "no", "RATE": "1e-4", "CODE": "007"}
    assert (task.gpus, task.file_mounts) == (4, {})
    assert all(key in "".join(task.cloud_only_notices) for key in ("use_spot", "service", "/data"))


def test_a_version_read_as_a_redirection_is_noticed(ws):
    assert not version_redirections("pip install 'a>=1' \"b>=2\" c==1 2>&1 >log # d>=1\necho e>1")
    ws.write("task.yaml", "setup: |\n  pip() { :; }\n  pip install torch \\\n    datasets>=2.8.0\n")
    stderr = ws.muster("run", "task.yaml").stderr
    assert "task.yaml:4" in stderr
    assert "'datasets>=2.8.0'" in stderr


def test_a_failed_setup_is_named_and_no_setup_skips_it(ws):
    ws.write("task.yaml", "setup: |\n  echo\n  sh -c 'exit 4' | tee log\n  echo\nrun: touch ran\n")
    ws.muster("check", "task.yaml")
    assert not (ws.path / "log").exists()
    ws.muster("run", "task.yaml", code=4)
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["where"]) == ("setup", "task.yaml:3")
    assert not (ws.path / "ran").exists()
    ws.muster("run", "--no-setup", "task.yaml")
    assert (ws.path / "ran").exists()


def test_only_what_setup_leaves_running_lives_on(ws):
    ws.write("task.yaml", "setup: sleep 600 & echo $! >server\nrun: sleep 600 & kill -0 $(cat server)\n")
    result = ws.muster("run", "--shutdown-timeout=1", "task.yaml", code=None, timeout=60)
    server = psutil.Process(pid_in(ws, "server"))
    try:
        assert result.returncode == 0, result.stderr
        assert server in ws.processes()
    finally:
        server.kill()
    wait_until(lambda: not ws.processes())


def test_secrets_are_in_no_log_record_or_argv(ws):
    value = os.urandom(8).hex()
    script(ws, "print(os.environ['KEY'])\nready()\nwait('go')\nraise ValueError(os.environ['KEY'])")
    text = f"""
        secrets:
          KEY:
          WRITTEN: {value[::-1]}
        setup: echo "$KEY" >got; set -x; echo "key=$KEY $WRITTEN"
        run: torchrun train.py
    """
    ws.write("task.yaml", text)
    assert "KEY" in ws.muster("run", "task.yaml", code=2).stderr
    job = ws.start("muster", "run", "task.yaml", env={"KEY": value})
    ws.wait_for("ready0")
    seen = [" ".join(process.cmdline()) for process in ws.processes()]
    ws.write("go", "")
    seen += job.communicate(timeout=60)
    seen += [path.read_text(errors="replace") for path in ws.home.rglob("*") if path.is_file()]
    assert (ws.path / "got").read_text().strip() == value
    assert any("key=*** ***" in text for text in seen)
    assert "ValueError" in ws.why()["cause"]["summary"]
    assert not [text for text in seen if value in text or value[::-1] in text]


def test_launchers_are_musters_in_a_venv_and_in_called_scripts(ws):
    venv.create(ws.path / "env", symlinks=True)
    ws.write("env/bin/torchrun", "#!/bin/sh\necho original\n", executable=True)
    ws.write("show.py", "import os, sys\nprint(sys.prefix, os.environ['WORLD_SIZE'])\n")
    ws.write("inner.sh", "#!/bin/bash\ndeepspeed --num_gpus 1 show.py\n", executable=True)
    ws.write(
        "task.yaml",
        """
        run: |
          source env/bin/activate
          torchrun --nproc-per-node 2 show.py
          ./inner.sh
          muster run show.py
          command torchrun
        """,
    )
    result = ws.muster("run", "task.yaml")
    assert result.stdout.splitlines() == [*(f"{ws.path / 'env'} {size}" for size in (2, 2, 1, 1)), "original"]
    assert "command torchrun" in result.stderr


@pytest.mark.parametrize("launch", ["torchrun train.py 2>&1 | tee log", "bash inner.sh"])
def test_a_launched_jobs_verdict_becomes_the_tasks(ws, launch):
    ws.write("train.py", "\nx = 1\nraise ValueError('bad batch')\n")
    ws.write("inner.sh", "torchrun train.py\n")
    ws.write("task.yaml", f"name: outer\nrun: |\n  {launch}\n  echo done\n")
    ws.muster("run", "task.yaml", code=1)
    verdict = ws.why()
    assert verdict["run"].endswith("outer")
    assert (verdict["cause"]["kind"], verdict["cause"]["where"]) == ("exception", "train.py:2")


def test_the_last_launched_jobs_verdict_stands(ws):
    ws.write("train.py", "raise SystemExit(3)\n")
    ws.write("task.yaml", "run: torchrun train.py || echo handled $?\n")
    assert ws.muster("run", "task.yaml", code=3).stdout == "handled 3\n"
    ws.write("task.yaml", "run: torchrun train.py || torchrun --no-python true\n")
    ws.muster("run", "task.yaml")


STALLS_AND_SAVES = """
    def read_shard():
        wait("go")

    helper = subprocess.Popen(["sleep", "600"])
    muster.progress(7)
    muster.should_stop()
    read_shard()
    while not muster.should_stop():
        muster.progress(8)
        time.sleep(0.02)
    wait("disk")
    assert helper.poll() is None
    helper.kill()
"""


@pytest.mark.integration
def test_a_task_sees_the_stall_of_its_job_and_waits_for_its_save(ws):
    script(ws, STALLS_AND_SAVES, imports="import muster")
    ws.write("task.yaml", "name: outer\nrun: torchrun --nproc-per-node 2 train.py | tee log\n")
    job = Live(ws, "muster", "run", "--hang-warn", "1", "--notify", "cat >>told", "task.yaml")
    told = ws.path / "told"
    stall = json.loads(wait_until(lambda: told.exists() and told.read_text()))
    assert (stall["run"][10:], stall["status"], stall["cause"]["kind"]) == ("outer", "running", "hang")
    assert ws.why()["cause"] == stall["cause"]
    assert [rank["step"] for rank in json.loads(ws.muster("stacks", "--json", stall["run"]).stdout)] == [7, 7]
    job.release("go")
    job.says("moving again")
    assert job.said.partition("moving again")[0].count("no progress") == 1
    ws.muster("stop", "--no-wait")
    job.says("ranks have 10m30s")
    wait_until(lambda: '"Exited"' in (ws.home / "runs" / stall["run"] / "events.jsonl").read_text())
    job.release("disk")
    job.finish(143)
    assert "it launched stopped through should_stop()" in job.said


@pytest.mark.integration
def test_a_task_says_that_it_cut_a_save_short(ws):
    script(ws, STALLS_AND_SAVES, imports="import muster")
    ws.write("task.yaml", "run: torchrun train.py\n")
    job = Live(
        ws, "muster", "run", "--hang-warn", "1", "--notify", "touch told", "--shutdown-timeout", "0.2", "task.yaml"
    )
    ws.wait_for("told")
    job.process.terminate()
    job.finish(143)
    assert "did not all stop through should_stop(), so a checkpoint may be incomplete" in job.said


def test_a_tasks_limits_hold_for_its_job(ws):
    body = """
        def on_term(*_):
            time.sleep(0.5)
            mark("outlived")

        signal.signal(signal.SIGTERM, on_term)
        muster.progress(1)
        idle()
    """
    script(ws, body, imports="import muster")
    ws.write("task.yaml", "run: torchrun train.py\n")
    ws.muster("run", "--hang-timeout", "0.5", "--shutdown-timeout", "0", "task.yaml", code=1)
    assert ws.why()["cause"]["kind"] == "hang"
    assert not (ws.path / "outlived").exists()


def on_hosts(ws, rig, *flags):
    return ws.start(*rig.on("n1"), "muster", "run", "--hosts", "n1,n2,n3", *flags, "task.yaml")


def test_variables_workdir_and_mounts_reach_every_host(ws, rig):
    ws.write("data/part/a.txt", "mounted")
    (rig.local("n1") / "code").mkdir()
    (rig.local("n1") / "code" / "show.py").write_text(
        textwrap.dedent("""
            import json, os, sys
            data = open("/mnt/local/sets/one/part/a.txt").read()
            print(json.dumps({**os.environ, "stage": sys.argv[1], "data": data}))
        """)
    )
    text = f"""
        num_nodes: 2
        resources: {{accelerators: "L4:2"}}
        workdir: /mnt/local/code
        envs: {{SET: one, RATE: "1", ODD: "a 'b' $c"}}
        file_mounts:
          /mnt/local/sets/${{SET}}: data
        setup: {sys.executable} show.py setup
        run: {sys.executable} show.py run
    """
    ws.write("task.yaml", text)
    job = on_hosts(ws, rig, "--env", "RATE=2", "--env", "HOME=/mnt/local", "--env", "MUSTER_CACHE=/mnt/local/cache")
    stdout, stderr = job.communicate(timeout=100)
    assert job.returncode == 0, stderr
    found = list(map(json.loads, stdout.splitlines()))
    for stage, prefix in (("setup", "SKYPILOT_SETUP_"), ("run", "SKYPILOT_")):
        names = ("NODE_RANK", "NODE_IPS", "NUM_GPUS_PER_NODE")
        places = sorted([env[prefix + name] for name in names] for env in found if env["stage"] == stage)
        assert places == [[rank, "10.77.0.1\n10.77.0.2", "2"] for rank in "01"]
    common = {tuple(env.get(name) for name in ("SKYPILOT_NUM_NODES", "RATE", "ODD", "data", "RANK")) for env in found}
    assert common == {("2", "2", "a 'b' $c", "mounted", None)}
    assert len({env["SKYPILOT_TASK_ID"] for env in found}) == 1


def test_a_failure_names_its_line_and_host(ws, rig):
    ws.write("task.yaml", "run: |\n  [ $SKYPILOT_NODE_RANK != 1 ] | tee /dev/null\n  sleep 600\n")
    assert finish(on_hosts(ws, rig))[0] == 1
    cause = ws.why()["cause"]
    assert (cause["hosts"], cause["where"]) == (["n2"], "task.yaml:2")


def test_hosts_join_with_a_token_of_the_tasks(ws, rig):
    ws.write("train.py", "import os, sys, time\nsys.exit(6) if os.environ['RANK'] == '2' else time.sleep(600)\n")
    text = """
        name: outer
        run: |
          test -n "$MUSTER_TOKEN"
          torchrun --nnodes $SKYPILOT_NUM_NODES --node_rank $SKYPILOT_NODE_RANK \\
            --master_addr $(echo "$SKYPILOT_NODE_IPS" | head -n1) --master_port 29731 train.py
    """
    ws.write("task.yaml", text)
    code, said = finish(on_hosts(ws, rig))
    assert (code, said.count("train.py on 3 ranks")) == (6, 1)
    (run,) = (ws.home / "runs").glob("*outer*")
    assert ws.why(run.name)["cause"]["hosts"] == ["n3"]


MULTINODE = """
    name: outer
    num_nodes: 3
    envs:
      MY_VAR: "two words"
      DEEPSPEED_ENVS: "MY_VAR,SKYPILOT_NODE_RANK"
    setup: |
      source /mnt/local/multinode/bin/activate
      if [ $? -eq 0 ]; then
        echo "reused"
      else
        PYTHON -m venv --without-pip /mnt/local/multinode
      fi
    run: |
      source /mnt/local/multinode/bin/activate
      if [ "${SKYPILOT_NODE_RANK}" == "0" ]; then
        for ip in $SKYPILOT_NODE_IPS; do echo "$ip slots=1"; done >hostfile
        echo "MY_VAR=\\"$MY_VAR\\"" >.deepspeed_env
        deepspeed --hostfile hostfile train.py 2>&1 | tee training.log
      fi
"""


def test_one_host_launches_deepspeed_on_all(ws, rig):
    ws.write("task.yaml", MULTINODE.replace("PYTHON", sys.executable))
    ws.write("train.py", "import os, sys\nprint('rank', os.environ['RANK'], os.environ['MY_VAR'], sys.prefix)\n")
    code, stderr = finish(on_hosts(ws, rig))
    assert code == 0, stderr
    log = (ws.path / "training.log").read_text()
    assert all(f"rank {rank} two words /mnt/local/multinode\n" in log for rank in range(3))

    script(ws, "1 / 0 if RANK == 2 else idle()")
    assert finish(on_hosts(ws, rig, "--name", "second"))[0] == 1
    (run,) = (ws.home / "runs").glob("*second*")
    cause = ws.why(run.name)["cause"]
    assert (cause["kind"], cause["hosts"]) == ("exception", ["n3"])


def test_a_script_that_bash_cannot_read_starts_nothing(ws):
    ws.write("task.yaml", "setup: touch began\nrun: |\n  echo a\n  fi\n")
    assert "task.yaml:4" in ws.muster("run", "task.yaml", code=2).stderr
    assert not (ws.path / "began").exists()


def test_a_success_does_not_erase_a_failure_that_ran_beside_it(ws):
    ws.write("bad.py", "raise SystemExit(4)\n")
    ws.write("good.py", "import os, time\nopen('began', 'w')\nwhile not os.path.exists('failed'): time.sleep(0.01)\n")
    script = "torchrun good.py &\n  until [ -e began ]; do sleep 0.01; done\n  torchrun bad.py || touch failed\n  wait"
    ws.write("task.yaml", f"run: |\n  {script}\n")
    ws.muster("run", "task.yaml", code=4)


def test_a_pipeline_in_the_background_is_warned_of(ws):
    ws.write("task.yaml", "run: |\n  true | cat &\n  ( true | cat ) &\n  wait\n")
    stderr = ws.muster("run", "task.yaml").stderr
    assert "task.yaml:2" in stderr
    assert "task.yaml:3" not in stderr
