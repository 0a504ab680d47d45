"""What ranks write comes through whole, and neither the screen nor the disk can hold up or harm a job."""

import collections
import contextlib
import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import termios
import time

import psutil
import pytest

from tests.support.harness import wait_until
from tests.support.steps import finish, pid_in, script, start

pytestmark = pytest.mark.integration


def test_ranks_keep_their_streams_and_musters_words_go_to_standard_error(ws):
    script(ws, "print('out', RANK); print('err', RANK, file=sys.stderr)")
    result = ws.muster("run", "-n", "2", "train.py")
    assert sorted(result.stdout.splitlines()) == ["out 0", "out 1"]
    assert sorted(line for line in result.stderr.splitlines() if not line.startswith("muster:")) == ["err 0", "err 1"]


def test_lines_written_in_pieces_stay_whole(ws):
    script(
        ws,
        """
        for piece in range(5):
            os.write(1, b"%d" % RANK)
            mark(f"{piece}-{RANK}")
            wait(*(f"{piece}-{rank}" for rank in range(3)))
            time.sleep(0.05)  # in all, longer than a prompt is held
        print()
        """,
    )
    assert sorted(ws.muster("run", "-n", "3", "train.py").stdout.splitlines()) == ["00000", "11111", "22222"]


def test_last_lines_without_an_end_are_neither_lost_nor_joined(ws):
    script(ws, "print('last', RANK, end='')")
    lines = ws.muster("run", "-n", "2", "train.py", stderr=subprocess.STDOUT).stdout.splitlines()
    assert sorted(line for line in lines if not line.startswith("muster:")) == ["last 0", "last 1"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_colour_and_bytes_that_are_not_text_pass_unchanged(ws, ranks):
    data = b"\x1b[31mred\x1b[0m \xff\xfe caf\xc3\xa9\r\n\n" + bytes(range(256)) + b"\n"
    script(ws, f"if RANK == 0: os.write(1, {data!r}); os.write(2, {data!r})")
    result = ws.muster("run", "-n", str(ranks), "train.py", text=False, env={"LC_ALL": "C"})
    assert result.stdout == data
    assert data in result.stderr
    assert ws.muster("logs", "--rank", "0", text=False).stdout == data * 2


def test_very_long_lines_stay_whole(ws):
    script(ws, "for _ in range(3): print(str(RANK) * 3_000_000)")
    lines = ws.muster("run", "-n", "2", "train.py").stdout.splitlines()
    assert sorted((line[0], line.count(line[0]), len(line)) for line in lines) == [
        (rank, 3_000_000, 3_000_000) for rank in "000111"
    ]


def peak(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize("end", [b"\n", b"x"], ids=["lines", "one-line"])
def test_a_flood_that_nobody_reads_stalls_nothing_loses_nothing_and_fits_in_memory(ws, end):
    megabytes = 128
    script(
        ws,
        f"""
        for _ in range({megabytes}):
            sys.stdout.buffer.write((b"x" * 1023 + {end!r}) * 1024)
        sys.stdout.flush()
        ready()
        wait("go")
        """,
    )
    job = start(ws, text=False)
    total, seen = 2 * megabytes << 20, 0
    # The end of a line that has none may be held until the job ends.
    while seen < total - (40 << 20):
        seen += len(os.read(job.stdout.fileno(), 1 << 20))
    own = [process for process in ws.processes() if process.name().startswith("muster")]
    assert len(own) == 4
    peaks = {process.name(): peak(process) >> 20 for process in own}
    ws.write("go", "")
    while data := os.read(job.stdout.fileno(), 1 << 20):
        seen += len(data)
    assert finish(job)[0] == 0
    assert max(peaks.values()) < 150, peaks
    assert 0 <= seen - total <= (0 if end == b"\n" else 100), "only line ends may be added, between two ranks' lines"
    for log in ws.home.glob("runs/*/*/*.stdout"):
        assert log.stat().st_size == megabytes << 20
        log.unlink()  # pytest keeps its folders


NUMBERED = """
    ready()
    wait("go")
    for number in range(20_000):
        print(RANK, number, "x" * 200, file={stream})
"""


def assert_numbered(text):
    numbers = collections.defaultdict(list)
    for line in text.splitlines():
        if not line.startswith("muster:"):
            assert line.endswith(" " + "x" * 200), "a line was broken"
            rank, number, _ = line.split()
            numbers[rank].append(int(number))
    assert numbers == {rank: list(range(20_000)) for rank in "01"}


def test_a_suspended_screen_does_not_stall_the_job_and_loses_nothing(ws):
    script(ws, NUMBERED.format(stream="sys.stdout"))
    job = start(ws)
    os.killpg(job.pid, signal.SIGSTOP)
    ws.write("go", "")
    wait_until(lambda: ws.why()["status"] == "succeeded")
    os.killpg(job.pid, signal.SIGCONT)
    assert_numbered(job.communicate(timeout=60)[0])
    assert job.returncode == 0


@pytest.mark.parametrize("stream", ["sys.stdout", "sys.stderr"])
def test_a_slow_pager_gets_whole_lines(ws, stream):
    script(ws, NUMBERED.format(stream=stream))
    job = start(ws, stderr=subprocess.STDOUT, text=False)
    ws.write("go", "")
    wait_until(lambda: ws.why()["status"] == "succeeded")
    text = b""
    for _ in range(12):
        text += job.stdout.read(300_000)
        time.sleep(0.15)  # a person reading a page
    assert_numbered((text + job.stdout.read()).decode())


def test_a_failure_ends_the_other_ranks_while_nobody_reads(ws):
    script(
        ws,
        """
        print("x" * 5_000_000)
        ready()
        while RANK == 0:
            print("x" * 100)
        wait("ready0")
        raise ValueError("behind the flood")
        """,
    )
    job = start(ws)
    wait_until(lambda: ws.why()["status"] == "failed")
    assert not psutil.pid_exists(pid_in(ws, "ready0"))
    code, stderr = finish(job)
    assert code == 1
    assert stderr.endswith(ws.muster("why").stdout)


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["stdout", "both"])
def test_on_a_closed_pipe_the_job_goes_on_and_is_logged(ws, stderr):
    script(ws, NUMBERED.format(stream="sys.stdout"))
    job = start(ws, stderr=stderr)
    job.stdout.close()
    ws.write("go", "")
    assert job.wait(60) == 0
    assert ws.muster("logs").stdout.count("x" * 200) == 40_000


@pytest.mark.parametrize("redirection", [">&- 2>&- <&-", ">/dev/full 2>/dev/full"])
def test_a_screen_that_cannot_be_written_does_not_harm_the_job(ws, redirection):
    script(ws, "print('out'); print('err', file=sys.stderr)")
    assert ws.run("sh", "-c", f"muster run -n 2 train.py {redirection}").returncode == 0
    assert ws.muster("logs", "--rank", "1").stdout.split() in (["out", "err"], ["err", "out"])


def read_until(fd, text):
    seen = b""
    while text not in seen:
        assert select.select([fd], [], [], 30)[0], f"no {text!r} in {seen!r}"
        data = os.read(fd, 1 << 16)
        assert data, f"no {text!r} in {seen!r}"
        seen += data
    return seen


@pytest.mark.parametrize("fd", [1, 2])
def test_a_progress_bar_is_shown_while_it_moves_and_other_lines_stay_clear_of_it(ws, fd):
    script(
        ws,
        f"""
        if RANK == 0:
            os.write({fd}, b"\\r 10%")
            wait("more")
            os.write({fd}, b"\\r100%\\n")
        else:
            wait("speak")
            print("from rank 1")
        """,
    )
    job = ws.start("muster", "run", "-n", "2", "train.py", stderr=subprocess.STDOUT, text=False)
    read_until(job.stdout.fileno(), b"\r 10%")
    ws.write("speak", "")
    assert b"\nfrom rank 1\n" in read_until(job.stdout.fileno(), b"from rank 1\n")
    ws.write("more", "")
    read_until(job.stdout.fileno(), b"\r100%\n")
    assert job.wait(60) == 0


def test_the_traceback_of_a_handled_error_is_shown_while_the_rank_runs(ws):
    script(ws, "subprocess.run([sys.executable, '-c', '1 / 0']); wait('go')")
    job = ws.start("muster", "run", "train.py")
    read_until(job.stderr.fileno(), b"ZeroDivisionError")
    ws.write("go", "")
    assert job.wait(60) == 0


def test_showing_an_error_once_hides_nothing_else(ws):
    script(
        ws,
        """
        import traceback
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            try:
                raise OSError(f"shard {'AB'[RANK]} is damaged")
            except OSError:
                traceback.print_exc()
            print(f"saved to folder {'AB'[RANK]}", file=sys.stderr)
            ready()
            wait("ready0", "ready1")
        finally:
            raise ValueError("no data")
        """,
    )
    stderr = ws.muster("run", "-n", "2", "train.py", code=1).stderr
    assert "saved to folder A" in stderr
    assert "saved to folder B" in stderr


class Terminal:
    def __init__(self, ws):
        self.ws = ws
        self.fd, self.device = os.openpty()
        self.resize(33, 111)

    def resize(self, rows, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def start(self, *args, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        control = lambda: fcntl.ioctl(self.device, termios.TIOCSCTTY, 0)  # noqa: E731
        return self.ws.start("muster", "run", *args, "train.py", preexec_fn=control, **(streams | options))

    def expect(self, text):
        return read_until(self.fd, text)

    def type(self, keys):
        os.write(self.fd, keys)


@pytest.fixture
def terminal(ws):
    terminal = Terminal(ws)
    yield terminal
    for fd in (terminal.fd, terminal.device):
        with contextlib.suppress(OSError):
            os.close(fd)


def test_ranks_see_a_terminal_and_its_size_as_it_changes(ws, terminal):
    script(
        ws,
        """
        if RANK == 1:
            print("size", *os.get_terminal_size(1), os.isatty(2))
            while tuple(os.get_terminal_size(2)) != (77, 22):
                time.sleep(0.01)
            print("resized")
        """,
    )
    job = terminal.start("-n", "2")
    terminal.expect(b"size 111 33 True\r\n")
    terminal.resize(22, 77)
    terminal.expect(b"resized\r\n")
    assert job.wait(60) == 0


def test_a_redirected_stream_is_no_terminal_to_the_ranks(ws, terminal):
    script(ws, "print(os.isatty(1), os.isatty(2))")
    assert terminal.start(stdout=subprocess.PIPE).communicate(timeout=60)[0] == "False True\n"


def test_ctrl_c_typed_on_a_terminal_stops_the_job(ws, terminal):
    script(ws, "ready(); idle()")
    job = terminal.start("-n", "2")
    ws.wait_for("ready0", "ready1")
    terminal.type(b"\x03")
    terminal.expect(b"job stopped")
    assert job.wait(60) == 130


def test_closing_the_terminal_stops_the_job(ws, terminal):
    script(ws, "ready()\nwhile True: print('step'); time.sleep(0.01)")
    job = terminal.start("-n", "2")
    ws.wait_for("ready0", "ready1")
    os.close(terminal.fd)
    terminal.fd = -1
    assert job.wait(60) == 129


@pytest.mark.parametrize("start_flags", [(), ("--cold",)], ids=["warm", "cold"])
def test_breakpoint_works_on_a_terminal(ws, terminal, start_flags):
    script(ws, "answer = 6\nbreakpoint()\nprint('went', 'on')")
    job = terminal.start(*start_flags)
    terminal.expect(b"(Pdb) ")
    terminal.type(b"p answer * 7\n")
    terminal.expect(b"42\r\n(Pdb) ")
    terminal.type(b"c\n")
    terminal.expect(b"went on")
    assert job.wait(60) == 0


def test_breakpoint_works_through_pipes(ws):
    script(ws, "answer = 6\nbreakpoint()\nprint('went', 'on')")
    job = ws.start("muster", "run", "train.py", stdin=subprocess.PIPE)
    read_until(job.stdout.fileno(), b"(Pdb) ")
    stdout, _ = job.communicate("p answer * 7\nc\n", timeout=60)
    assert stdout == "42\n(Pdb) went on\n"
    assert job.returncode == 0


def test_a_home_that_cannot_be_written_costs_one_warning(ws):
    script(ws, NUMBERED.format(stream="sys.stdout"))
    home = ws.write("go", "") / "home"  # below a file, which stops root too
    result = ws.muster("run", "-n", "2", "train.py", env={"MUSTER_HOME": str(home)})
    assert_numbered(result.stdout)
    assert result.stderr.count(str(home)) == 1


def test_without_a_run_the_verdict_is_shown_and_points_to_no_logs(ws):
    home = script(ws, "raise ValueError('bad batch')") / "home"
    stderr = ws.muster("run", "train.py", env={"MUSTER_HOME": str(home)}, code=1).stderr
    verdict = stderr[stderr.index("job failed") :]
    assert "bad batch" in verdict
    assert "muster logs" not in verdict


@pytest.fixture
def on_small_disk(ws, needs_root):
    """Runs shell commands where `disk` holds 4 MB, and MUSTER_HOME is on it."""
    (ws.path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=4m tmpfs disk"
    if ws.run("unshare", "--mount", "sh", "-c", mount).returncode:
        pytest.skip("needs root, to mount a small disk")

    def run(shell):
        home = str(ws.path / "disk/home")
        return ws.run("unshare", "--mount", "sh", "-c", f"{mount} || exit 99\n{shell}", env={"MUSTER_HOME": home})

    return run


FILL = "cat /dev/zero >disk/filler 2>/dev/null"


@pytest.mark.parametrize("before", ["", FILL, f"{FILL}; export TMPDIR=$PWD/disk"], ids=["fills", "full", "tmp-too"])
def test_a_full_disk_does_not_kill_a_healthy_job(ws, on_small_disk, before):
    script(ws, NUMBERED.format(stream="sys.stdout"))
    ws.write("go", "")
    result = on_small_disk(f"{before}\nmuster run -n 2 train.py")
    assert result.returncode == 0, result.stderr
    assert_numbered(result.stdout)
    assert "disk/home" in result.stderr


def test_a_verdict_that_could_not_be_written_is_not_a_failure(ws, on_small_disk):
    script(ws, "")
    result = on_small_disk(f"{FILL}; muster run train.py && muster why --json && muster why && muster ps")
    assert "the verdict could not be written" in result.stderr
    verdict, *words = result.stdout.splitlines()
    verdict = json.loads(verdict)
    assert (verdict["status"], verdict["exit_code"], verdict["cause"]["kind"]) == ("stopped", None, "unknown")
    assert "how the job ended is unknown" in words[0]
    assert words[-1].split()[1] == "unknown"
    assert "failed" not in result.stdout


def test_the_verdict_is_recorded_on_a_disk_that_the_job_filled(ws, on_small_disk):
    script(ws, f"os.system({FILL!r}); print('x' * 100_000); raise ValueError('y' * 10_000)")
    assert "ValueError: yyy" in on_small_disk("muster run -n 2 train.py >/dev/null 2>&1; muster why").stdout


def test_logs_do_not_take_the_space_that_a_checkpoint_needs(ws, on_small_disk):
    script(ws, "for _ in range(6_000): print('x' * 1000)\nopen('disk/checkpoint', 'wb').write(bytes(1 << 20))")
    result = on_small_disk("muster run train.py >/dev/null")
    assert result.returncode == 0, result.stderr
