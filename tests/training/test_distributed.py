import os

import pytest

from muster.errors import UsageError
from muster.training.distributed import World


@pytest.mark.integration
def test_a_recipes_error_is_shown_once_in_the_verdict_and_keeps_its_exit_code(ws):
    ws.write(
        "recipe.py",
        """
        import threading, time
        from muster.recipes.flags import Flags
        from muster.training.distributed import run

        def main(world):
            threading.Thread(target=time.sleep, args=[1000]).start()
            Flags("sft", None).parse()

        run(main)
        """,
    )
    stderr = ws.muster("run", "-n", "2", "recipe.py", "--absent", code=2).stderr
    assert stderr.count("does not support --absent") == 1
    assert stderr.index("job failed") < stderr.index("does not support --absent") < stderr.index("hint: see")
    assert "on " + os.uname().nodename + " gave up: muster.recipes.sft does not support --absent\n" in stderr
    cause = ws.why()["cause"]
    assert (cause["summary"], cause["hint"][:4]) == ("muster.recipes.sft does not support --absent", "see ")
    assert ws.muster("logs", "--rank", "0").stdout.startswith("muster: error: muster.recipes.sft does not support")


def test_the_tasks_of_a_bare_srun_do_not_each_train_alone(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(UsageError, match="4 processes were started, but init_process_group cannot connect them"):
        World().join()
