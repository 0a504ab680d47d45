"""The scripts that the cases run as ranks: `scenarios.py NAME`. In a rehearsal they run on the CPU and gloo."""

import ctypes
import datetime
import json
import os
import pickle
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

ON_GPU = os.environ["SCENARIO_DEVICE"] == "cuda"
RANK = int(os.environ.get("RANK", 0))
SHARING = os.environ["SCENARIO_SHARING"]
DEVICE = torch.device("cuda", RANK if SHARING == "two_gpus" else 0) if ON_GPU else torch.device("cpu")
CYCLES_PER_SECOND = 1_500_000_000


def record(name, value):
    with open(f"partial-{name}-{RANK}", "w") as file:
        json.dump(value, file, default=repr)
    os.rename(file.name, f"record-{name}-{RANK}.json")


def dump(name):
    """Records what each of torch's dump functions returns or raises, with none of Muster's code in between."""
    found = {"cpu_seconds": time.process_time(), "at": time.time()}
    for function in ("_dump_nccl_trace_json", "_dump_fr_trace_json", "_dump_nccl_trace", "_dump_fr_trace"):
        call = getattr(torch._C._distributed_c10d, function, None)
        variants = [{}, {"backend": "nccl2"}] if "backend:" in (call.__doc__ or "") else [{}]
        for options in variants if call else ():
            key = " ".join([function, *options.values()])
            try:
                is_json = function.endswith("json")
                found[key] = json.loads(call(**options)) if is_json else pickle.loads(call(True, False, **options))
            except Exception as error:
                found[key] = repr(error)
    record(name, found)


def stage_fault():
    """Marks that the script has got as far as its fault, and dumps the recorders while the fault lasts."""
    record("staged", {"cpu_seconds": time.process_time(), "at": time.time()})
    timer = threading.Timer(3, dump, ["dump"])
    timer.daemon = True
    timer.start()


def share_the_gpu():
    """NCCL refuses two ranks on one GPU, unless it is told not to, or takes them to be on different hosts."""
    if SHARING == "host_ids":
        os.environ.update(NCCL_HOSTID=f"host-{RANK}", NCCL_NET="Socket", NCCL_NET_PLUGIN="none", NCCL_IB_DISABLE="1")
    elif SHARING == "multi_rank":
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"


def init(**options):
    share_the_gpu()
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo", **options)


def step():
    values = torch.ones(1024, device=DEVICE)
    dist.all_reduce(values)
    return values[0].item()


def join(**options):
    init(**options)
    for _ in range(3):
        assert step() == dist.get_world_size()


def occupy_device(seconds):
    if ON_GPU:
        torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))
    else:
        time.sleep(seconds)


def connect():
    join()
    dump("dump")
    dist.destroy_process_group()


def absent_rank(**options):
    join(**options)
    stage_fault()
    if RANK == 1:
        time.sleep(600)
    step()


def absent_rank_with_timeout():
    absent_rank(timeout=datetime.timedelta(seconds=15))


def absent_at_start():
    stage_fault()
    if RANK == 1:
        time.sleep(600)
    join(**({"device_id": DEVICE} if ON_GPU else {}))


def absent_stage():
    def exchange():
        sent, received = torch.ones(8, device=DEVICE), torch.zeros(8, device=DEVICE)
        operations = [dist.P2POp(dist.isend, sent, 1 - RANK), dist.P2POp(dist.irecv, received, 1 - RANK)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return received[0].item()

    join()
    exchange()
    step()
    time.sleep(0.5)  # NCCL's watchdog retires finished work every 0.1 s.
    dump("healthy")
    stage_fault()
    if RANK == 1:
        time.sleep(600)
    exchange()


def stuck_device():
    join()
    occupy_device(0.001)  # Loading a kernel may wait for the GPU, so each is loaded before the fault.
    stage_fault()
    if RANK == 1:
        occupy_device(120)
    step()


def slow_device():
    join()
    for _ in range(150):
        occupy_device(0.1 if RANK == 1 else 0.001)
        step()
    dump("dump")
    dist.destroy_process_group()


def alone_after_uneven_gather():
    join()
    sizes = (4, 8) if ON_GPU else (4, 4)  # gloo has no uneven all_gather.
    parts = [torch.zeros(size, device=DEVICE) for size in sizes]
    dist.all_gather(parts, torch.ones(sizes[RANK], device=DEVICE))
    step()
    time.sleep(0.5)
    dump("dump")
    end = time.monotonic() + (10 if RANK == 0 else 0)
    while time.monotonic() < end:
        torch.ones(256, 256, device=DEVICE).sum().item()


def in_thread(function):
    """Returns what the function returns or raises in a new thread."""
    results = []

    def call():
        try:
            results.append(function())
        except Exception as error:
            results.append(repr(error))

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    return results[0]


def capture(meanwhile):
    """Calls `meanwhile` during the capture of a CUDA graph, and returns its result and whether the graph works."""
    values = torch.zeros(8, device=DEVICE).add_(0)
    if not ON_GPU:
        return {"result": meanwhile(), "replayed": None}
    graph, found = torch.cuda.CUDAGraph(), {"result": None}
    try:
        with torch.cuda.graph(graph):
            values.add_(1)
            found["result"] = meanwhile()
            values.add_(1)
        graph.replay()
        return found | {"replayed": values[0].item() == 2}
    except Exception as error:
        return found | {"replayed": False, "error": repr(error)}


def graph_capture():
    join()
    time.sleep(0.5)
    hook = sys.modules["_muster_rank.hook.recorder_dumps"]
    event = torch.cuda.Event() if ON_GPU else None
    if ON_GPU:
        event.record()

    def dump_as_the_hook_does():
        found = {"entries": sum(map(len, hook.entries().values()))}
        if ON_GPU:
            event.query()  # A dump does this for each unfinished collective.
            mode = ctypes.c_int(2)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
            found["mode"] = mode.value
        return found

    def await_stacks():
        record("capturing", True)
        while not os.path.exists("stacks-taken"):
            time.sleep(0.05)

    record("with-stacks", capture(await_stacks))
    record("with-hook", capture(lambda: in_thread(dump_as_the_hook_does)))
    # This shows whether the hook's call is needed. It comes last, because it may leave CUDA unusable.
    record("without-hook", capture(lambda: in_thread(event.query if ON_GPU else bool)))
    os._exit(0)


def compile_model():
    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(64, 4, 128) for _ in range(2))).to(DEVICE)
    model(torch.ones(16, 4, 64, device=DEVICE)).sum().backward()
    compiled = torch.compile(model, **({"mode": "reduce-overhead"} if ON_GPU else {"backend": "aot_eager"}))
    join()
    record("compiling", True)
    for _ in range(4):
        model.zero_grad()
        compiled(torch.ones(16, 4, 64, device=DEVICE)).sum().backward()
        step()
    dist.destroy_process_group()


def out_of_memory():
    torch.empty(1 << 46, dtype=torch.uint8, device=DEVICE)


def device_assert():
    torch.ones(4, device=DEVICE)[torch.tensor([9], device=DEVICE)].sum().item()


def missing_device():
    torch.ones(1, device=f"cuda:{torch.cuda.device_count()}")


def killed_while_holding_memory():
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    free = torch.cuda.mem_get_info(DEVICE)[0] if ON_GPU else 1 << 20
    record(f"start-{attempt}", {"at": time.time(), "free": free})
    pinned = min(os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4, 8 << 30) if ON_GPU else 1 << 20
    held = [torch.ones(free * 8 // 10, dtype=torch.uint8, device=DEVICE)]
    if attempt == "0":
        held.append(torch.empty(pinned, dtype=torch.uint8, pin_memory=ON_GPU))
        record("killed", {"at": time.time(), "bytes": [len(each) for each in held]})
        os.kill(os.getpid(), signal.SIGKILL)


def snapshots():
    """Trains with dropout, and is killed once if `SCENARIO_KILL` says so. On a GPU the state is 0.8 GB."""
    import muster
    from muster import checkpoint

    torch.manual_seed(0)
    width, name = 4096 if ON_GPU else 64, os.environ["SCENARIO_KILL"]
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.Dropout(0.1))]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimizer, seconds = torch.optim.AdamW(model.parameters(), fused=True), []
    with checkpoint.Saver(name, {"model": model, "optimizer": optimizer}, save_every=4, snapshot_every=1) as saver:
        for step in range(first := saver.load(), 10):
            loss = model(torch.randn(8, width, device=DEVICE)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if (name, muster.attempt(), step) == ("once", 1, 6):
                os.kill(os.getpid(), signal.SIGKILL)
            value, began = loss.item(), time.perf_counter()
            saver.step(step + 1)
            seconds.append(time.perf_counter() - began)
    record(name, {"first": first, "loss": value, "seconds": seconds})


def busy():
    held = torch.ones(1 << 30 if ON_GPU else 1, dtype=torch.uint8, device=DEVICE)
    record("busy", {"bytes": len(held)})
    while not os.path.exists("measured"):
        occupy_device(0.05)
        held[0].item()


def timed_all_reduce():
    from muster.hardware_check import measure

    share_the_gpu()
    os.environ["LOCAL_RANK"] = str(DEVICE.index or 0)
    backend = "nccl" if ON_GPU else "gloo"
    record("result", measure.in_child(lambda: measure.all_reduce("pair", RANK, 2, backend, 60), 60))


def reported_losses():
    """Reports losses while the GPU is a second behind, and then from inside a CUDA graph's capture."""
    import muster

    losses = torch.tensor([1.0, 2.0, float("nan"), 0.5], device=DEVICE)
    muster.progress(0, loss=losses[0])
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda._sleep(CYCLES_PER_SECOND)
    began = time.monotonic()
    for step in (1, 2, 3):
        muster.progress(step, loss=losses[step])
    record("seconds", time.monotonic() - began)
    if ON_GPU:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            muster.progress(4, loss=losses[0] * 2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
