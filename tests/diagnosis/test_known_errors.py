"""Known error texts, and reading tracebacks and crash dumps.

The texts of CUDA, NCCL, cuBLAS, Triton and ROCm come from their source or binaries, and not from real faults.
"""

import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.diagnosis import failures, known_errors, tracebacks
from muster.diagnosis.failures import Failure
from muster.protocol.events import Exited
from muster.protocol.stacks import Error, Frame, OomKill

GLOO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:534]"
NCCL = "DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.21.5\nLast error:\n"

ROCM = "by GPU node-2 (Agent handle: 0x55d0)"

# The texts that prove a fault of the host, each with a word that its next step must have.
HARDWARE = [
    ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "hardware"),
    ("CUDA error: uncorrectable ECC error encountered\nwe are taking the entire process down.", "hardware"),
    ("AcceleratorError: CUDA error: uncorrectable NVLink error detected during the execution", "hardware"),
    (f"Memory access fault {ROCM} on address 0x7f00. Reason: DRAM ECC failure.", "hardware"),
    (f"HW Exception {ROCM} reason :ECC", "hardware"),
    (f"{NCCL}NET/IB : mlx5_3:1 async fatal event: local catastrophic error", "adapter"),
    ("RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized", "fabric"),
    ("RuntimeError: CUDA error: system not yet initialized", "fabric"),
    ("Error 803: system has unsupported display driver / cuda driver combination", "reboot"),
    ("Error 804: forward compatibility was attempted on non supported HW", "compat"),
]

# Each text, and a word that its next step must have.
CAUSES = [
    ("train.py: error: unrecognized arguments: --local-rank=1", "hyphen"),
    ("RuntimeError: Expected to have finished reduction. Since `find_unused_parameters=True` is enabled", "loss"),
    ("ChildFailedError: train.py FAILED", "muster COMMAND"),
    ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of", "batch"),
    ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000 bytes.", "fewer ranks"),
    ("RuntimeError: CUDA error: device-side assert triggered", "out of range"),
    ("RuntimeError: CUDA error: an illegal memory access was encountered", "CUDA_LAUNCH_BLOCKING"),
    ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "batch"),
    ("RuntimeError: Triton Error [CUDA]: out of memory", "batch"),
    (f"{NCCL}Cuda failure 2 'out of memory'", "batch"),
    (f"{NCCL}Cuda failure 'out of memory'", "batch"),
    ("RuntimeError: CUDA error: unspecified launch failure", "kernel bug or a bad GPU"),
    ("RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", "kernel bug"),
    (f"Memory access fault {ROCM} on address 0x7f00. Reason: Write access to a read-only page.", "kernel bug"),
    (f"HW Exception {ROCM} reason :GPU Hang", "kernel bug"),
    ("RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusive"),
    ("RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.", "nvidia-smi"),
    ("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", "full GPU"),
    ("OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.", "stages"),
    ("RuntimeError: No HIP GPUs are available", "HIP_VISIBLE_DEVICES"),
    (f"{NCCL}Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 1", "NCCL_NVLS_ENABLE"),
    (f"we are taking the entire process down.\n{NCCL}NET/IB : mlx5_3:1 async fatal event on QP (0x7f)", "adapter"),
    (f"{NCCL}Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_3:1", "ibstat"),
    ("RuntimeError: CUDA error: invalid device ordinal", "visible"),
    ("RuntimeError: CUDA error: no kernel image is available for execution on the device", "build"),
    ("RuntimeError: The NVIDIA driver on your system is too old (found version 11040).", "driver"),
    ("AssertionError: Torch not compiled with CUDA enabled", "CPU build"),
    ("RuntimeError: No CUDA GPUs are available", "CUDA_VISIBLE_DEVICES"),
    ("ERROR: Failed to compile the C++ dataset helper functions", "--megatron-helpers"),
    ("RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing", "--cold"),
    (f"{NCCL}Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000", "set_device"),
    (f"{NCCL}Bootstrap : no socket interface found", "NCCL_SOCKET_IFNAME"),
    (f"{NCCL}Mismatched NCCL version detected : rank 0 version 22105 rank 8 version 22005", "same build"),
    (f"{NCCL}Message truncated : received 1024 bytes instead of 256", "different"),
    (f"{NCCL}Error while creating shared memory segment /dev/shm/nccl-Ab3 (size 9637888)", "in a pod"),
    (f"{NCCL}Error: failed to extend /dev/shm/nccl-Ab3 to 9637892 bytes", "/dev/shm"),
    (f"{NCCL}Call to ibv_reg_mr failed with error Cannot allocate memory", "locked"),
    (f"{NCCL}socketStartConnect: Connect to 10.0.0.2<4000> failed : Software caused connection abort", "NCCL_DEBUG"),
    (f"{GLOO} op.preamble.length <= op.nbytes. 400 vs 40", "different"),
    (f"{GLOO} Gloo connectFullMesh failed, error: Connection refused, remote=[127.0.1.1]:4000", "GLOO_SOCKET_IFNAME"),
    ("DistNetworkError: The server socket has failed to listen on any local network address. EADDRINUSE", "port"),
    ("RuntimeError: DDP expects same model across all ranks, but Rank 0 has 4 params, while rank 1 has 2", "model"),
    ("RuntimeError: Expected to have finished reduction in the prior iteration before starting", "find_unused"),
    ("RuntimeError: DataLoader worker (pid 88) is killed by signal: Bus error. It is possible that", "/dev/shm"),
    ("RuntimeError: [enforce fail at inline_container.cc:769] . PytorchStreamWriter failed writing file", "space"),
    ("OSError: [Errno 122] Disk quota exceeded", "quota"),
    ("RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory", "checkpoint"),
    ("OSError: [Errno 116] Stale file handle", "rename"),
    ("ValueError: offset must be non-negative and no greater than buffer length (4096)", ".bin"),
    ("ZeRORuntimeException: The checkpoint being loaded used a DP world size of 32 but the current", "convert"),
    ("train.py: error: unrecognized arguments: --local_rank=0", "--no_local_rank"),
    ("[Rank 1] ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress", "GIL"),
    *HARDWARE,
]

SYMPTOMS = [
    ("Aborting process on rank 1 due to timeout - timeout watchdog detected operation timeout", "timeout"),
    ("DistBackendError: Watchdog caught collective operation timeout: NCCL operation timed out", "timeout"),
    ("Aborting process on rank 1 due to error - timeout watchdog detected operation error", "lost-peer"),
    ("DistBackendError: NCCL communicator was aborted on rank 1.", "lost-peer"),
    ("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=122, OpType=ALLREDUCE)", "timeout"),
    ("[Rank 0] Received a dump signal due to a collective timeout from rank 3", "timeout"),
    (f"{GLOO} Timed out waiting 1800000ms for recv operation to complete", "timeout"),
    ("DistStoreError: Timed out after 601 seconds waiting for clients. 4/8 clients joined.", "timeout"),
    ("DistNetworkError: The client socket has timed out after 600000ms while trying to connect", "timeout"),
    ("DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cpu//0/1", "timeout"),
    (f"{GLOO} Connection closed by peer [10.0.0.2]:4000", "lost-peer"),
    (f"{GLOO} Read error [10.0.0.2]:4000: Connection reset by peer", "lost-peer"),
    (f"{NCCL}socketProgress: Connection closed by remote peer node-b<4000>", "lost-peer"),
    (f"{NCCL}NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129", "lost-peer"),
    ("DistBackendError: NCCL error: remote process exited or there was a network error", "lost-peer"),
    ("RuntimeError: [1] is setting up NCCL communicator and retreiving ncclUniqueId from [0]", "lost-peer"),
    ("DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.", "lost-peer"),
    ("RendezvousConnectionError: The connection to the C10d store has failed.", "lost-peer"),
]

UNKNOWN = [
    "[c10d] The client socket cannot be initialized (errno: 97 - Address family not supported by protocol).",
    "NCCL INFO NET/Plugin : No plugin found (libnccl-net.so), using internal implementation",
    "[WARNING] async_io requires the dev libaio .so object and headers but these were not found.",
    "Warning: Unable to resolve hostname to a (local) address. Using the loopback address as fallback.",
    "ConnectionResetError: [Errno 104] Connection reset by peer",
    "error: (28, 'Operation timed out after 30000 milliseconds with 0 bytes received')",
    "TimeoutError: The read operation timed out",
    "RuntimeError: DataLoader timed out after 5 seconds",
    "ValueError: bad batch 1412",
]


@pytest.mark.parametrize(("text", "word"), CAUSES)
def test_a_known_cause_has_a_next_step(text, word):
    found = known_errors.match(text)
    assert found.role == "cause"
    assert word in found.hint


@pytest.mark.parametrize("case", CAUSES)
def test_only_proof_of_a_fault_blames_the_host(case):
    cause = explain(Error("RuntimeError", case[0]))
    assert (cause.kind == "hardware") == cause.host_fault == (case in HARDWARE)


@pytest.mark.parametrize(("text", "role"), SYMPTOMS)
def test_a_symptom_points_at_another_rank(text, role):
    assert known_errors.match(text).role == role


@pytest.mark.parametrize("text", UNKNOWN)
def test_harmless_and_ordinary_texts_match_nothing(text):
    assert known_errors.match(text) is None


def test_every_row_has_an_example_here_and_every_fragment_can_match():
    assert {known_errors.match(text) for text, _ in CAUSES + SYMPTOMS} == set(known_errors.SIGNATURES)
    for row in known_errors.SIGNATURES:
        assert all(known_errors.match(fragment.upper()) is row for fragment in row.fragments)


def test_a_lost_peer_explains_a_later_error_and_a_handled_cause_does_not():
    assert tracebacks.is_symptom(Error("RuntimeError", "step failed", causes=(f"{GLOO} Connection closed by peer",)))
    assert tracebacks.signature(Error("KeyError", "'lr'", causes=(CAUSES[0][0],))) is None


def test_errors_are_the_same_despite_numbers_but_not_from_different_lines():
    def identity(message, line=8, type="ValueError"):
        return tracebacks.identity(Error(type, message, (Frame("/job/train.py", line, "step"),)))

    assert identity("rank 1: <Batch at 0x7fa0>") == identity("rank 12: <Batch at 0x7fbc>")
    assert len({identity("bad"), identity("worse"), identity("bad", line=9), identity("bad", type="KeyError")}) == 4


def test_the_users_frame_is_the_innermost_outside_libraries():
    files = [
        "<frozen runpy>",
        "/job/train.py",
        "/job/model.py",
        "/v/site-packages/torch/a.py",
        "/usr/lib/python3.11/b.py",
    ]
    frames = tuple(Frame(file, 1, "f") for file in files)
    assert tracebacks.user_frame(frames) == frames[2]
    assert tracebacks.user_frame(frames[3:]) == frames[4]
    assert tracebacks.user_frame(()) is None


def explain(error=None, exited=None):
    return failures.explain(Failure(error, exited), "/job")


def test_an_abort_is_explained_by_what_the_library_said_before_its_stack():
    stack = "".join(f"frame #{n}: c10::Error::Error() + 0x{n} in libc10.so\n" for n in range(20))
    tail = f"what():  CUDA error: device-side assert triggered\n{stack}Fatal Python error: Aborted\n"
    cause = explain(exited=Exited(0, -6, tail=tail))
    assert "out of range" in cause.hint
    assert any("device-side assert" in line for line in cause.evidence)


def test_a_kill_for_memory_explains_only_a_sigkill_that_was_not_ours():
    memory = OomKill("host", 16 << 30, None)
    cause = explain(exited=Exited(0, -9, peak=15 << 30, memory=memory))
    assert cause.kind == "out-of-memory"
    assert "15.0 GiB" in cause.summary
    assert "16.0 GiB" in cause.summary
    for exited in (Exited(0, -9), Exited(0, -11, memory=memory), Exited(0, -9, signalled=True, memory=memory)):
        assert explain(exited=exited).kind == "signal"


@pytest.mark.parametrize(
    ("module", "package"), [("einops", "einops"), ("cv2", "opencv-python"), ("google.protobuf", "protobuf")]
)
def test_a_missing_module_gives_its_package(module, package):
    error = Error("ModuleNotFoundError", f"No module named '{module}'", python="/v/python", installer="/v/pip install")
    assert explain(error).hint.endswith(f"/v/pip install {package}")


def printed(source):
    """What Python prints for the exception that `source` raises."""
    with pytest.raises(BaseException) as caught:
        exec(compile(source, "/job/train.py", "exec"), {})
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("source", "summary", "line"),
    [
        ("def f(): f()\nf()", "RecursionError: maximum recursion depth exceeded", 1),
        ("try: 1 / 0\nexcept Exception as error: raise KeyError('lr') from error", "KeyError: 'lr'", 2),
        ("def f():\n class Local(Exception): pass\n raise Local\nf()", "Local", 3),
        ("raise ValueError('one\\n  two\\nthree: 3')", "ValueError: one", 1),
        ("import json\njson.loads('')", "JSONDecodeError: Expecting value: line 1 column 1 (char 0)", 2),
    ],
)
def test_pythons_real_tracebacks_are_read(source, summary, line):
    error = tracebacks.parse_traceback(printed(source))
    assert tracebacks.summary(error) == summary
    assert [frame.line for frame in error.frames if frame.file == "/job/train.py"][-1] == line


def test_a_traceback_long_before_the_end_is_not_the_last_word():
    assert tracebacks.parse_traceback(printed("1 / 0") + "step: done\n" * 50) is None


names = st.text("abcXYZ_é", min_size=1, max_size=8)
phrases = st.text("abc :'\"(),é[]", max_size=20).map(str.strip)
stacks = st.lists(
    st.builds(Frame, names.map("/my job/{}.py".format), st.integers(1, 10**6), names, phrases), min_size=1, max_size=5
)
errors = st.tuples(names, phrases, stacks.map(tuple)).map(lambda fields: Error(*fields))
fragments = st.sampled_from(
    [
        "Traceback (most recent call last):\n",
        "Fatal Python error: Aborted\n",
        "Current thread 0x1 (most recent call first):\n",
        '  File "a.py", line 3, in f\n',
        '  File "a.py", line ',
        "9" * 5000,
        "Caught KeyError in DataLoader worker process 0.\n",
        "ValueError: x\n",
        "No module named 'a.b'",
        "\r",
        "\n",
    ]
)
junk = st.lists(fragments | st.text(max_size=5), max_size=12).map("".join)


def as_traceback(error):
    lines = ["Traceback (most recent call last):"]
    for frame in error.frames:
        lines.append(f'  File "{frame.file}", line {frame.line}, in {frame.function}')
        lines += [f"    {frame.source}", "    ~~~^^^"] if frame.source else []
    return [*lines, tracebacks.summary(error)]


@given(junk, errors, st.sampled_from(["{}\n", "{}\r\n", "[rank12]: {}\n", "\x1b[35m{}\x1b[0m\n"]))
def test_a_traceback_is_read_back_whatever_came_before_and_however_it_is_dressed(before, error, dress):
    assert tracebacks.parse_traceback(before + "".join(map(dress.format, as_traceback(error)))) == error


@given(errors, stacks.map(tuple))
def test_a_workers_error_is_unwrapped(inner, outer):
    text = "\n".join(as_traceback(inner))
    error, worker = tracebacks.unwrap(
        Error("RuntimeError", f"Caught {inner.type} in DataLoader worker process 3.\nOriginal {text}\n", outer)
    )
    assert error == inner._replace(frames=outer + inner.frames)
    assert worker == "DataLoader worker process 3"


@given(junk, st.lists(stacks, min_size=1, max_size=3), st.integers(0, 3))
def test_a_crash_gives_the_thread_that_crashed_or_else_the_main_one(before, threads, current):
    text = f"{before}Fatal Python error: Segmentation fault\n"
    for index, frames in enumerate(threads):
        text += f"\n{'Current thread' if index == current else 'Thread'} 0x7f{index} (most recent call first):\n"
        text += "".join(f'  File "{frame.file}", line {frame.line} in {frame.function}\n' for frame in frames[::-1])
    text += "\nExtension modules: torch._C (total: 1)\n"
    expected = threads[min(current, len(threads) - 1)]
    assert tracebacks.parse_crash(text) == tuple(frame._replace(source="") for frame in expected)


@given(junk, st.sampled_from([1, 2, 134, 137, 139, 255, -6, -7, -9, -11, -40]))
def test_any_last_words_give_a_short_cause(tail, status):
    for error in (None, tracebacks.parse_traceback(tail), Error("ValueError", tail)):
        cause = explain(error, Exited(0, status, tail=tail))
        assert 0 < len(cause.summary) <= 1000
        assert len(cause.evidence) < 25
        assert all(len(line) <= 1000 for line in cause.evidence)
