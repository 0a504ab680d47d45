"""The record of a job on disk: writing it, reading it, and showing it."""
