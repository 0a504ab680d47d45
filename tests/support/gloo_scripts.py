"""Beginnings for scripts whose ranks a test can hold up."""

import textwrap

HOLDS = """
import ctypes, os, select, signal, sys, threading, time
import muster
rank = int(os.environ["RANK"])
def hold(name):
    libc = ctypes.CDLL(None)
    new_files = libc.inotify_init()  # a rank that polled would not always be asleep
    assert libc.inotify_add_watch(new_files, b".", 0x100) >= 0
    while not os.path.exists(name):
        os.read(new_files, 4096)
    os.close(new_files)
def grip(library, name):
    pipe = os.open(name, os.O_RDWR)
    print("poll gave", library.poll((ctypes.c_int * 2)(pipe, select.POLLIN), 1, -1), flush=True)
"""
HELD = "sleeps in .* in hold"
TORCH = HOLDS + "import datetime, torch, torch.distributed as dist\nx = torch.ones(4)\n"
JOINED = TORCH + "dist.init_process_group('gloo')\n"


def write(ws, prelude, body):
    """Gives a function from a piece of a line to its place."""
    lines = ws.write("train.py", prelude + textwrap.dedent(body)).read_text().splitlines()
    return lambda piece: f"train.py:{next(number for number, line in enumerate(lines, 1) if piece in line)}"
