"""Packing Muster itself, and the working directory, for the pods."""

import gzip
import hashlib
import io
import os
import tarfile

import muster
from muster.engines import bootstrap_remote
from muster.errors import UsageError
from muster.sync.listing import list_shipment
from muster.sync.receiver import changed_during_sync


def package() -> bytes:
    """Return Muster's files as a .tar.gz, which is the same each time."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in bootstrap_remote.read_files(os.path.dirname(os.path.abspath(muster.__file__))):
            member = tarfile.TarInfo(f"muster/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), 6, mtime=0)


def write_workdir(folder: str, path: str) -> str:
    """Write the files that --sync ships as a .tar.gz, and return its SHA-256."""
    files = list_shipment(folder, folder, filtered=True).files or ()
    source = folder
    try:
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for file in files:
                source = os.path.join(folder, file.path)
                archive.add(source, file.path, recursive=False, filter=_without_owner)
    except OSError as error:
        if error.errno is None:  # This is how tarfile says that the file has shrunk.
            raise changed_during_sync(source) from None
        raise UsageError(f"cannot pack {source} into {path}: {error.strerror}") from None
    digest = hashlib.sha256()
    with open(path, "rb") as written:
        while data := written.read(1 << 20):
            digest.update(data)
    return digest.hexdigest()


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member
