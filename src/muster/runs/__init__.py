"""Writes and reads a run: the record of one job on disk."""
