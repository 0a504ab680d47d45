"""Showing a run: the live screen, `muster top` and the HTML report."""
