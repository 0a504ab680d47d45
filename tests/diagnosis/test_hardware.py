"""The hints for faulty hardware."""

import pytest

from muster.agent.health.faults import DRIVER
from muster.diagnosis import hardware
from muster.protocol.events import PlannedHost
from muster.protocol.hardware import Fault, HealthReport


@pytest.mark.parametrize(("subjects", "helps"), [(["GPU 1"], True), ([DRIVER], False), (["GPU 1", DRIVER], False)])
def test_leaving_a_gpu_out_is_advised_only_where_it_helps(subjects, helps):
    report = HealthReport(tuple(Fault("fatal", subject, "is broken") for subject in subjects))
    assert ("--exclude" in hardware.hint_before_the_start({PlannedHost("n1", 0, 0): report})) == helps
