"""`--image` through Pyxis.

The slow tests need the real plugin and enroot, which `RIG_PYXIS` and `RIG_ENROOT` name.
"""

import os
import subprocess
import sys

import pytest

from muster.schedulers.slurm import pyxis
from tests.support.clusters import FOUR, IMAGE, SAVES, shown
from tests.support.steps import script

# It lists Pyxis's options, and records them in place of starting a container.
STAND_IN = (
    '[ "$1" = --help ] && { echo --container-image --container-writable --container-env; exit; }',
    'for word; do shift; case $word in --container-*) echo "$word" >>asked;; *) set -- "$@" "$word";; esac; done',
)
INSIDE = """
    import os
    print("is", os.path.exists("/bin/busybox") and not os.path.exists("/usr/bin/srun"), *map(os.environ.get, %r))
"""


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("pytorch/pytorch:2.8", "pytorch/pytorch:2.8"),
        ("ubuntu:24.04", "ubuntu:24.04"),
        ("nvcr.io/nvidia/pytorch:25.01-py3", "nvcr.io#nvidia/pytorch:25.01-py3"),
        ("docker://registry:5000/a/b", "registry:5000#a/b"),
        ("nvcr.io#nvidia/pytorch", "nvcr.io#nvidia/pytorch"),
        ("docker.io/library/python", "library/python"),
        ("images/train.sqsh", "/project/images/train.sqsh"),
        ("../train", "/train"),
    ],
)
def test_an_images_name_is_written_as_enroot_reads_it(given, name):
    assert pyxis.image_name(given, "/project") == name


def test_srun_is_given_the_image_and_the_mounts_where_it_has_pyxis(ws, login):
    env = login.wrap("srun", *STAND_IN) | {"NCCL_DEBUG": "INFO", "HF_HOME": "/not/mounted"}
    command = f"muster run --image nvcr.io/x/y:1 --python {sys.executable} --mount /usr:/data:ro show.py"
    log = login.batch(command, header="-w n1,n2 --gpus-per-node=2", env=env)
    assert shown(log) == FOUR
    assert "since their paths are not mounted: HF_HOME" in log
    image, mounts, _, names = (ws.path / "asked").read_text().splitlines()
    assert image == "--container-image=nvcr.io#x/y:1"
    assert mounts == f"--container-mounts=/usr:/data:ro,{ws.path}:{ws.path}"
    assert "NCCL_DEBUG" in names


def test_a_path_that_pyxis_would_misread_is_refused(ws, login):
    (ws.path / "a$(b)").mkdir()
    log = login.batch("muster run --image x --mount 'a$(b)' show.py", env=login.wrap("srun", *STAND_IN))
    assert "Pyxis cannot mount" in log
    assert not (ws.path / "asked").exists()


@pytest.fixture(scope="module")
def image(cluster):
    """The flags for a squashfs file of busybox, in which this Python is mounted."""
    if not os.environ.get("RIG_PYXIS"):
        pytest.skip("needs RIG_PYXIS")
    cluster.make_image()
    (cluster.path / "image/etc/environment").write_text("PATH=/bin\nNCCL_DEBUG=the-images\n")
    subprocess.run(["mksquashfs", "image", "rig.sqsh", "-quiet"], cwd=cluster.path, check=True, timeout=60)
    return ["--image", str(cluster.path / "rig.sqsh"), *IMAGE[2:]]


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_ranks_run_in_the_image(ws, login, image, nodes):
    ws.write("train.py", INSIDE % ["CUDA_VISIBLE_DEVICES", "NCCL_DEBUG", "SLURM_NNODES"])
    flags = "--on", "slurm", "--nnodes", str(nodes), "-n", "2", *image
    result = login.muster("run", *flags, "train.py", env={"NCCL_DEBUG": "mine"})
    assert shown(result.stdout) == [f"True 0,1 mine {nodes}"] * 2 * nodes


@pytest.mark.slow
def test_ranks_in_the_image_save_ahead_of_the_limit(ws, login, image):
    script(ws, SAVES, imports="import muster")
    job = login.submit("--nnodes", "2", "--gpus", "1", "--time", "30", "--save-ahead", "1785", *image, "train.py")
    job.says("about to reach its time limit")
    login.hurry(job.number)
    job.finish()
    assert login.why()["attempts"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--image=./missing.sqsh", "Pyxis could not start the image ./missing.sqsh: .*No such file"),
        ("--mount=/missing", "Pyxis could not start the image .*/missing"),
        ("--python=/missing", "no such interpreter: /missing"),
    ],
)
def test_what_pyxis_cannot_start_is_explained(login, image, flag, said):
    job = login.submit("--nnodes", "2", *image, flag, "show.py")
    job.says(said)
    job.finish(2 if flag.startswith("--python") else 1)
