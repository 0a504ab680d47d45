"""Preflight's reading of the user's source. None of that code is run."""
