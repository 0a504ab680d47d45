"""Learning who is at the other end of a Unix socket."""

import os
import socket
import struct


def accept_own(listener: socket.socket) -> tuple[socket.socket, int] | None:
    """The next waiting connection from this user, with its pid. Other users are turned away."""
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return None
        pid, uid = peer(connection)
        if uid == os.geteuid():
            return connection, pid
        connection.close()


def peer(connection: socket.socket) -> tuple[int, int]:
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid
