"""`muster.run`: calling a Python function on every rank.

    the caller ─► launcher ─► coordinator ◄── one stream per host ──► agent ◄──► ranks
    caller.py     launcher.py                                agent/function.py   rank/function/

The caller starts the launcher as a new program, and is never forked. So it may have threads and a CUDA context, and its
signal handlers and children are left alone. The launcher then does what `muster run` does.

The call and the ranks' outcomes are two files in memory, which the coordinator inherits. It sends the call to each
agent, and appends what the ranks send back. Only the caller and the ranks ever unpickle.
"""
