"""Snapshots: checkpoints in memory that each host's agent keeps, so that they outlive the ranks."""
