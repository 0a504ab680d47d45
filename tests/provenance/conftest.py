import json

import pytest

TRAIN = """
import os, sys, yaml, muster, helper
print("says", helper.WORD, os.environ.get("RATE"), *sys.argv[1:])
open("result", "w").write(helper.WORD)
muster.progress(3, loss=len(helper.WORD))
"""


@pytest.fixture
def project(ws):
    """The workspace as a git repository with one commit, which ignores data/ and what the script writes."""

    def git(*args, **options):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "protocol.file.allow=always"]
        result = ws.run("git", *identity, *args, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    ws.git = git
    ws.show = lambda *args: json.loads(ws.muster("show", "--json", *args).stdout)
    ws.write("train.py", TRAIN)
    ws.write("helper.py", "WORD = 'first'\n")
    ws.write(".gitignore", "/data\nresult\n__pycache__\n")
    git("init", "--quiet", "--initial-branch=main")
    git("add", ".")
    git("commit", "--quiet", "-m", "one")
    return ws
