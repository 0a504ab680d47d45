"""The store's port, held from before the ranks start so that no other job can take it."""

import socket


class Port:
    """With `listen`, the socket is ready to be handed to the store's server.

    Without, it is only a reservation: the kernel gives the port to nobody who asks for a free one, yet lets rank 0
    listen on it. It would let another job's rank 0 do so too, so Muster's jobs also claim a name for the port.
    """

    def __init__(self, number: int, *, loopback: bool, listen: bool) -> None:
        dual = not loopback and socket.has_dualstack_ipv6()
        self.socket = socket.socket(socket.AF_INET6 if dual else socket.AF_INET)
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if dual:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            self.socket.bind(("127.0.0.1" if loopback else "", number))
            self.number: int = self.socket.getsockname()[1]
            self._claim.bind(f"\0muster-port-{self.number}")
            if listen:
                self.socket.listen(socket.SOMAXCONN)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self.socket.close()
        self._claim.close()
