"""`wait`, `logs --tail`, `ps NAME` and `clean RUN`."""

import json

from tests.support.harness import wait_until

WAITS = """
    import os, sys, time
    for number in range(5):
        print("line", number, flush=True)
    print("unfinished", end="", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)
    print(" no more")
    sys.exit(7)
"""


def test_wait_and_tail_follow_a_job_to_its_exit_code(ws):
    ws.write("train.py", WAITS)
    run = ws.muster("run", "--detach", "train.py").stdout.strip()
    wait_until(lambda: "unfinished" in ws.muster("logs").stdout)
    assert ws.muster("logs", "--tail", "2").stdout.split() == ["line", "4", "unfinished"]
    assert f"{run} goes on" in ws.muster("wait", "--timeout", "0.1", code=124).stderr
    assert f"kept {run}: it is running" in ws.muster("clean", run).stderr

    follower, waiter = ws.start("muster", "logs", "-f", "--tail", "2"), ws.start("muster", "wait", "--json")
    assert follower.stdout.readline() == "line 4\n"
    ws.write("go", "")
    assert json.loads(waiter.communicate()[0])["status"] == "failed" and waiter.returncode == 7
    assert follower.stdout.read() == "unfinished no more\n" and follower.wait() == 0
    assert "exited with code 7" in ws.muster("wait", "train", code=7).stderr
    assert ws.muster("logs", "--tail", "0").stdout == ""
    assert json.loads(ws.muster("logs", "--tail", "1", "--json").stdout)["text"] == "unfinished no more"
    assert ws.muster("logs", "--tail", "99").stdout == ws.muster("logs").stdout


def test_ps_and_clean_take_a_name(ws):
    def listed(*args):
        return [row["run"] for row in json.loads(ws.muster("ps", "--json", *args).stdout)]

    ws.write("train.py", "")
    for name in ("sweep", "sweep", "sweep", "other"):
        ws.muster("run", "--name", name, "train.py")
    other, *sweep = listed()
    assert listed("sweep") == sweep and listed(sweep[1]) == [sweep[1]]
    assert "no run is named 'typo'" in ws.muster("clean", "other", "typo", code=2).stderr
    assert "the name of the run is empty" in ws.muster("clean", "", code=2).stderr
    assert ws.muster("clean", f"{ws.home}/runs/{sweep[2]}/").stdout.split() == [sweep[2]]
    assert ws.muster("clean", "sweep", "--keep", "1").stdout.split() == [sweep[1]]
    assert listed() == [other, sweep[0]]
