"""Works out why a job failed, from the events that its agents reported.

`first_cause.py` picks the failure that came first, `failures.py` and `rank_outcomes.py` describe it, `known_errors.py`
adds a hint, and `hangs/` explains a job that has stopped making progress. Nothing here does I/O, and no message claims
more than the evidence shows.
"""
