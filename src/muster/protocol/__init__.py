"""The messages that Muster's processes send each other, and that a run stores. It uses only the standard library.

Field names are part of the format on disk and on the wire, so they never change, and a new field needs a default.
"""
