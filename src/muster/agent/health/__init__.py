"""Checking this host's GPUs and InfiniBand ports.

A call into a sick driver can block for ever, so the agent never makes one. `probe.py` runs as a process of its own,
reads NVML (`nvml.py`) and the kernel (`kernel.py`), and sends back plain readings. `monitor.py` is the agent's side of
that process, and `faults.py` decides what the readings mean.
"""
