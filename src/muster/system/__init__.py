"""Linux processes, sockets and an event loop.

This package knows nothing of jobs, and uses only the standard library.
"""
