"""The code that runs in each Python process of a `muster exec` command, and hands each launch to Muster.

`muster/takeover/` is the launcher's side.
"""
