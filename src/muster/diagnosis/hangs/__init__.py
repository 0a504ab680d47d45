"""Explaining a hang from the stacks and collectives of all ranks."""
