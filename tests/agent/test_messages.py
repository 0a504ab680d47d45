"""The full text of the agent's most common messages: preflight, the warm start, MASTER_PORT and shutdown.

After rewording a message, run `pytest --inline-snapshot=fix` on this file and read the difference.
"""

# ruff: noqa: E501  (a message is kept on one line, however long)

import re
import socket
import sys

from inline_snapshot import snapshot

from tests.support.harness import Live


def stable(ws, text):
    """Replace what differs between machines and between runs."""
    text = text.replace(sys.executable, "PYTHON").replace(str(ws.path), "FOLDER")
    text = text.replace(f"is Python {sys.version.split()[0]}", "is Python VERSION")
    text = re.sub(r"\b(in|after|up to) \d[\d.]*m?s\b", r"\1 TIME", text)
    return re.sub(r"pid \d+", "pid N", text)


def messages(ws, stderr, *words):
    """Return each of Muster's messages that contains one of `words`, with the indented lines that belong to it."""
    found = re.findall(r"^muster: .*(?:\n+ +.*)*", stderr, re.MULTILINE)
    return stable(ws, "\n".join(message for message in found if any(word in message for word in words)))


def check(ws, *args, **options):
    """Return the findings of `muster check`, except those about this machine's free space."""
    stderr = ws.muster("check", *args, code=None, **options).stderr
    return messages(ws, re.sub(r"muster: warning: .* has only .* free\n.*\n", "", stderr), "warning:", "job failed")


def install_library(ws, name, source):
    """Put a library where Muster takes it for an installed one, and return the environment that finds it."""
    ws.write(f"site-packages/{name}.py", source)
    return {"PYTHONPATH": str(ws.path / "site-packages")}


def test_a_missing_import(ws):
    ws.write("train.py", "import os\nimport absent\n")
    assert check(ws, "train.py") == snapshot("""\
muster: job failed after TIME: 1 problem found before the start

  no module named 'absent' in PYTHON
    imported by train.py:2
    hint: if it is a library, install it there: PYTHON -m pip install absent\
""")


def test_imports_that_may_not_fail(ws):
    ws.write(
        "train.py",
        """
        try:
            import optional
        except ImportError:
            pass

        def evaluate():
            import absent
        """,
    )
    assert check(ws, "train.py") == snapshot("""\
muster: warning: no module named 'absent' in PYTHON
  imported by train.py:7, inside a function
  hint: if it is a library, install it there: PYTHON -m pip install absent
muster: warning: no module named 'optional' in PYTHON, but the import is inside a try block\
""")


def test_a_missing_module_after_dash_m(ws):
    ws.write("project/__init__.py", "")
    assert check(ws, "-m", "absent") == snapshot("""\
muster: job failed after TIME: 1 problem found before the start

  no module named 'absent' in PYTHON
    it is the module given to -m
    hint: if it is a library, install it there: PYTHON -m pip install absent\
""")
    assert check(ws, "-m", "project.absent") == snapshot("""\
muster: warning: no module named 'project.absent' in PYTHON
  it is the module given to -m, but importing its parent package may create it
  hint: its package exists, so check the rest of the name\
""")


def test_a_syntax_error(ws):
    ws.write("train.py", "x = = 1\n")
    assert check(ws, "train.py") == snapshot("""\
muster: job failed after TIME: 1 problem found before the start

  train.py:1: SyntaxError: invalid syntax
        x = = 1
    hint: correct it; PYTHON is Python VERSION\
""")


def test_a_script_that_chooses_its_own_gpus(ws):
    ws.write("train.py", "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n")
    assert check(ws, "train.py") == snapshot("""\
muster: warning: train.py:2 sets CUDA_VISIBLE_DEVICES itself, which overrides the GPUs that Muster assigned
  hint: remove that line, and set CUDA_VISIBLE_DEVICES in front of the muster command\
""")


def test_a_launcher_flag_after_the_script(ws):
    ws.write("train.py", "")
    assert check(ws, "train.py", "--max-restarts", "3") == snapshot("""\
muster: warning: --max-restarts comes after train.py, so it goes to the script, which does not mention it
  hint: if it is meant for the launcher, put it before train.py\
""")


def test_more_ranks_than_gpus(ws, driver):
    ws.write("train.py", "")
    env = {"LD_LIBRARY_PATH": driver, "CUDA_VISIBLE_DEVICES": "0,1"}
    assert check(ws, "-n", "3", "train.py", env=env) == snapshot("""\
muster: warning: 3 ranks, but only 2 visible GPUs under CUDA_VISIBLE_DEVICES=0,1
  hint: a rank that takes the GPU of its LOCAL_RANK will fail: start fewer ranks\
""")


def test_a_library_that_cannot_be_preloaded(ws):
    install_library(ws, "harmless", "")
    env = install_library(ws, "reads_rank", "import os\nRANK = os.environ['RANK']\n")
    ws.write("train.py", "import harmless\nimport reads_rank\n")
    stderr = ws.muster("run", "-n", "2", "train.py", env=env).stderr
    assert messages(ws, stderr, "warm start", "cold start") == snapshot(
        "muster: warm start: imported harmless once, in TIME; each rank imports reads_rank itself, because it reads the environment variable RANK, which differs between ranks or attempts"
    )


def test_a_cold_start(ws):
    ws.write("train.py", "")
    assert messages(ws, ws.muster("run", "--cold", "train.py").stderr, "cold start") == snapshot(
        "muster: cold start: --cold was given"
    )


def test_master_port_in_use(ws):
    ws.write("train.py", "import os\nprint(os.environ['MASTER_PORT'])\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = ws.muster("torchrun", "--master-port", port, "train.py")
    text = messages(ws, result.stderr, "MASTER_PORT")
    assert text.replace(port, "TAKEN").replace(result.stdout.strip(), "FREE") == snapshot(
        "muster: MASTER_PORT TAKEN is in use; using MASTER_PORT=FREE"
    )


def test_a_rank_that_ignores_sigterm(ws):
    ws.write(
        "train.py",
        """
        import signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        open("ready", "w").close()
        time.sleep(600)
        """,
    )
    job = Live(ws, "muster", "run", "--shutdown-timeout", "1", "train.py")
    ws.wait_for("ready")
    job.process.terminate()
    job.finish(code=143)
    assert messages(ws, job.said, "sending SIGKILL") == snapshot(
        "muster: rank 0 did not exit within 1s of being asked to stop (--shutdown-timeout); sending SIGKILL"
    )


def test_a_rank_that_is_saving(ws):
    ws.write(
        "train.py",
        """
        import os, time

        def save_checkpoint():
            open("ready", "w").close()
            while not os.path.exists("finish"):
                time.sleep(0.02)

        save_checkpoint()
        time.sleep(600)
        """,
    )
    job = Live(ws, "muster", "run", "train.py")
    ws.wait_for("ready")
    job.process.terminate()
    job.says("finish saving")
    job.release("finish")
    job.finish(code=143)
    assert messages(ws, job.said, "finish saving") == snapshot("muster: waiting up to TIME for rank 0 to finish saving")


def test_a_process_that_outlives_the_ranks(ws):
    ws.write("train.py", "import subprocess\nsubprocess.Popen(['sleep', '600'])\n")
    stderr = ws.muster("run", "--shutdown-timeout", "1", "train.py").stderr
    assert messages(ws, stderr, "left running") == snapshot(
        "muster: every rank has finished, but the job left running: sleep (pid N). Waiting up to TIME before sending SIGTERM; press Ctrl-C to stop now"
    )
