"""Typed options in, a running job out.

    Options ─► request.py ─► Request ─┬─► plan.py ─► Plan ─► start.py ─► RunningJob
                                      └─► submit.py ─► a scheduler

Nothing here parses a command line or takes over its caller. Signal handlers, the standard streams and the exit code
belong to `cli/`.
"""
