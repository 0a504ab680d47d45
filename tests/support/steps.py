"""Scripts whose ranks a test can pace and find, through files."""

import textwrap

import psutil

# A grace that no test can outwait: a job that ends under it did not end by running out of time.
ENDLESS = ("--shutdown-timeout", "3600")

STEPS = """
    import os, signal, subprocess, sys, time

    RANK = int(os.environ["RANK"])

    def mark(name, text=""):
        with open(f".{name}", "w") as file:
            file.write(str(text))
        os.rename(f".{name}", name)

    def ready():
        mark(f"ready{RANK}", os.getpid())

    def wait(*names):
        while not all(map(os.path.exists, names)):
            time.sleep(0.01)

    def idle():
        while True:
            time.sleep(1)

    def detach(name, stubborn=False):
        "Starts a daemon: forked twice, in its own session, with none of the rank's streams."
        if child := os.fork():
            os.waitpid(child, 0)
            return wait(name)
        os.setsid()
        if os.fork():
            os._exit(0)
        os.closerange(0, 256)
        signal.signal(signal.SIGTERM, signal.SIG_IGN if stubborn else signal.SIG_DFL)
        mark(name, os.getpid())
        idle()
"""

# Until "go", rank N stays in step 5 * (N + 1). With three ranks, the first step that none has begun is 16.
APART = """
    for step in range(1, 1000):
        if muster.should_stop():
            print("saved at", step)
            break
        if step == 5 * (RANK + 1):
            ready()
            wait("go")
"""


def script(ws, body, *, name="train.py", imports=""):
    """Writes a script that can use everything in STEPS. `imports` come first, where a first launch looks for them."""
    ws.write("steps.py", STEPS)
    return ws.write(name, f"{imports}\nfrom steps import *\n{textwrap.dedent(body)}")


def start(ws, *flags, ranks=2, before=(), **options):
    job = ws.start(*before, "muster", "run", "-n", str(ranks), *flags, "train.py", **options)
    ws.wait_for(*(f"ready{rank}" for rank in range(ranks)))
    return job


def finish(job, timeout=60):
    stderr = job.communicate(timeout=timeout)[1]
    return job.returncode, stderr


def pid_in(ws, name):
    return int((ws.path / name).read_text())


def own_process(job, name):
    (found,) = (child for child in psutil.Process(job.pid).children(recursive=True) if child.name() == name)
    return found
