"""Typed options in, a running job out.

Nothing here parses a command line or takes over its caller. Signal handlers, the standard streams and the exit code
belong to `cli/`.
"""
