"""Writes a run as one HTML page, for `muster report`."""
