"""Plan the check's job, and collect its measurements from the job's events."""

import json
import os
from collections.abc import Callable

from muster.display.live import Screen
from muster.errors import UsageError
from muster.hardware_check.outliers import RESULT_PREFIX, AllReduce, Matmul
from muster.job.model import STDOUT
from muster.job.options import Options
from muster.job.plan import Plan
from muster.launch.launchers import Launcher
from muster.launch.plan import make_plan
from muster.launch.request import Request, resolve
from muster.protocol import codec, events
from muster.protocol.hardware import Fault, HealthReport

PROGRAM = "muster.hardware_check.ranks"
_TIMEOUT = 60.0  # For one measurement, which includes the start-up of CUDA and NCCL.


def request_for(options: Options, say: Callable[[str], None]) -> Request:
    """Return the request that tests every host of these options, spares included."""
    if options.on:
        hint = "run it inside the allocation, as in `salloc --nodes 4 muster check --hardware`"
        raise UsageError("--hardware tests hosts that you already have, and cannot be submitted with --on", hint=hint)
    own = options._replace(
        script=PROGRAM,
        module=True,
        no_python=False,
        args=[str(options.hang_timeout or _TIMEOUT)],
        name=options.name or "hardware-check",
        quiet=True,
        max_restarts=0,
        keep_warm=0.0,
        hang_warn=0.0,  # Each measurement has its own timeout.
        hang_timeout=None,
    )
    request = resolve(own, Launcher(), say)
    request.notices.unused("max_restarts keep_warm hang_warn detach no_python", "--hardware runs one test to its end")
    return request._replace(hosts=request.hosts._replace(spares=0, min_hosts=None))


def plan_for(request: Request) -> Plan:
    """Return the plan. The test reads no file of the user's, so the hosts need not have the working directory."""
    plan = make_plan(request)
    pythons = [plan.job.program.python, *(host.python or "" for host in plan.hosts)]
    if plan.job.container or plan.shipments or any(os.sep in path and not os.path.isabs(path) for path in pythons):
        return plan
    return plan._replace(job=plan.job._replace(folder=os.sep))


class Collector(Screen):
    """The job's screen. It keeps the ranks' stdout off the terminal, and gathers what the report needs."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.hosts: tuple[events.PlannedHost, ...] = ()
        self.matmuls: list[Matmul] = []
        self.all_reduces: list[AllReduce] = []
        self.faults: dict[tuple[str, Fault], None] = {}  # What the passive checks found, with each host's name.
        self._unfinished_line = b""

    def show(self, message: codec.Message) -> None:
        if isinstance(message, events.Output) and message.stream == STDOUT:
            if message.rank == 0:
                self._read_results(message.data)
            return
        super().show(message)
        match message:
            case events.Entry(event=events.Planned() as planned):
                self.hosts = planned.hosts
            case events.Entry(host=int(host), event=HealthReport() as report):
                self.faults |= {(self._names.get(host, f"host {host}"), fault): None for fault in report.faults}

    def _read_results(self, data: bytes) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            if line.startswith(RESULT_PREFIX.encode()):
                results = json.JSONDecoder().raw_decode(line[len(RESULT_PREFIX) :].decode(errors="replace"))[0]
                self.matmuls += map(Matmul._make, results.get("matmuls", ()))
                self.all_reduces += [AllReduce(tuple(hosts), *rest) for hosts, *rest in results.get("all_reduces", ())]
