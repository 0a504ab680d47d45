"""Reads SkyPilot-style task files, makes a job of one, and runs its scripts on a host."""
