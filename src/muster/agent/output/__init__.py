"""Capturing the ranks' stdout and stderr, and forwarding them to log files and the coordinator."""
