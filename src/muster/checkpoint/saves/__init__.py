"""Saves: checkpoints in a folder or an object store. docs/reference/formats.md describes their files."""
