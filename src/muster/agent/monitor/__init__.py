"""Watching this host's ranks: their progress, stacks, resource use and out-of-memory kills."""
