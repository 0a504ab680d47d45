"""`make gpu`: what Muster does on a real GPU, recorded in one file. CONTRIBUTING.md has the instructions.

`__main__.py` runs the cases of `cases.py` within their deadlines. A case starts jobs through `harness.py`, and those
jobs run `scenarios.py`. Only the jobs import torch, and everything else needs only the standard library.
"""
