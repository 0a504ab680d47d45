"""Code that runs inside the ranks' Python, which may differ from the agent's and need not have Muster installed.

`boot/sitecustomize.py` loads this folder as the package `_muster_rank`. Modules here therefore import only each other,
with relative imports, and must run on Python 3.8. The modules that stay loaded in a rank import very little of the
standard library, because a module that Muster had loaded would hide a user's file of the same name. That is also why
they set `TYPE_CHECKING = False` and do not import `typing`.
"""
