"""Taking over the launches that a command or a task file makes.

The agent runs the command with shims on PATH and a `sitecustomize` on PYTHONPATH (`environment.py`). Where a Python
process is about to start ranks, `rank/takeover/` starts a nested Muster job in its place. That job reads the outer
one's flags from a private directory (`settings.py`), and reports back through files there (`nested_report.py` writes
them, and `nested_jobs.py` reads them). The outer run then stands for both.
"""
