"""Describes what the user asked for, and how that becomes ranks. Nothing here starts a process or opens a socket."""
