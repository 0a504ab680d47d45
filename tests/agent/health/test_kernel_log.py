"""Reading Xids from the kernel log, in the forms that drivers have written them."""

import pytest

from muster.agent.health.kernel import parse_xids


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("NVRM: Xid (0000:03:00): 14, Channel 00000001", ("0000:03:00", 14)),
        ("NVRM: Xid (PCI:0000:05:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off", ("0000:05:00", 79)),
        ("4,1,2,-;NVRM: Xid (PCI:0000:9B:00): 119, pid=2024380, name=python, Timeout after 6s", ("0000:9b:00", 119)),
        ("NVRM: Xid (PCI:0000:01:00 GPU-I:05): 94, pid=7194, Contained: CE User Channel", ("0000:01:00", 94)),
        ("NVRM: GPU 0000:29:00.0: GPU has fallen off the bus.", ("0000:29:00", 79)),
    ],
)
def test_an_xid_is_read_with_its_gpu(line, found):
    assert [each[:2] for each in parse_xids(f"other\n{line}\n")] == [found]


def test_an_nvswitch_error_is_not_taken_for_a_gpus():
    assert not parse_xids("nvidia-nvswitch0: SXid (PCI:0000:00:00.0): 20034, Fatal, Link 30 LTSSM Fault Up")
