"""The supervisor on each host. It starts that host's ranks, watches them, and cleans up after them.

Start with `keeper.py`, then `agent.py` and `attempt.py`. A host may have nothing but Python, so this package uses only
the standard library.
"""
