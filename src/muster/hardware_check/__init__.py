"""`muster check --hardware`: time a matmul on each device, and an all-reduce between pairs of hosts.

The check is an ordinary job, whose program is `ranks.py`. Its ranks take the measurements of `measure.py`, in the order
that `outliers.py` chooses. `job.py` plans that job and collects what rank 0 prints, and `report.py` shows it.

The first three of those run under the ranks' Python, which may be as old as 3.8.
"""
