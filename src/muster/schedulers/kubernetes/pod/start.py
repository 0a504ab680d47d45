"""Runs the module of Muster that its first argument names, after unpacking Muster from the ConfigMaps beside this file.

It keeps to the syntax of Python 3.6, so that an interpreter which is too old can say so.
"""

import os
import runpy
import sys

PARTS, PACKAGE = "/muster-package", "/muster/package"


def unpack() -> None:
    """Unpack the package. Two processes may do so at once."""
    import glob
    import io
    import pathlib
    import tarfile

    data = b"".join(pathlib.Path(part).read_bytes() for part in sorted(glob.glob(PARTS + "/part-*")))
    temporary = PACKAGE + "." + str(os.getpid())
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.extraction_filter = lambda member, _: member
        archive.extractall(temporary)
    try:
        os.rename(temporary, PACKAGE)
    except OSError:
        if not os.path.isdir(PACKAGE):
            raise


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036  (an image's Python can be any)
        sys.exit("Muster needs Python 3.10 or newer, and this is " + sys.version.split()[0])
    if not os.path.isdir(PACKAGE):
        unpack()
    sys.path.insert(0, PACKAGE)
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
