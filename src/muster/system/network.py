"""This host's network addresses, and the choice of the interface that gloo and NCCL use."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Mapping

GLOO, NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"

_SIOCGIFADDR = 0x8915
_SELDOM_ROUTED = ("docker", "br-", "virbr", "veth", "cni", "flannel", "cali", "tun", "tailscale", "zt", "usb")


def machine_id() -> str:
    """Return an id that is equal for two processes if, and only if, they share a loopback interface."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


def interfaces() -> dict[str, str]:
    """Return the interface of each address, best first: InfiniBand, which NCCL also prefers, and then by speed."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(any_socket, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                found[socket.inet_ntoa(reply[20:24])] = name
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as table:
        for digits, _, _, scope, _, name in map(str.split, table):
            if scope == "00":
                found[socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))] = name

    def preference(address: str) -> tuple[object, ...]:
        name = found[address]
        return ":" in address, name.startswith(_SELDOM_ROUTED), not name.startswith("ib"), -_speed(name)

    return {address: found[address] for address in sorted(found, key=preference)}


def _speed(name: str) -> int:
    try:
        with open(f"/sys/class/net/{name}/speed") as speed:
            return int(speed.read())
    except (OSError, ValueError):
        return 0


def selects(variable: str, setting: str, name: str) -> bool:
    """Return whether `variable=setting` selects the interface `name`.

    gloo takes a list of names. NCCL takes a list of prefixes, or of exact names after `=`, and excludes them after `^`.
    """
    if variable == GLOO:
        return name in setting.split(",")
    wanted = setting.lstrip("^=").split(",")
    named = name in wanted if setting.lstrip("^").startswith("=") else name.startswith(tuple(wanted))
    return named != setting.startswith("^")


def usable_addresses(env: Mapping[str, str], *, prefer_nccl: bool) -> tuple[str, tuple[str, ...]]:
    """Return the user's interface setting that applies, or "", and the addresses where others may reach this host."""
    known = interfaces()
    for variable in (NCCL, GLOO) if prefer_nccl else (GLOO, NCCL):
        setting = env.get(variable)
        chosen = tuple(address for address, name in known.items() if setting and selects(variable, setting, name))
        if chosen:
            return f"{variable}={setting}", tuple(address for address in chosen if not is_loopback(address))
    return "", tuple(address for address in known if not is_loopback(address))


def interface_variables(own_address: str, env: Mapping[str, str], *, joined: bool) -> dict[str, str]:
    """Return the environment variables that make gloo and NCCL use the interface that has `own_address`.

    A `joined` job, whose hosts were each started by the user, may already work. There, the only change is the one
    without which gloo would fail.
    """
    known = interfaces() if own_address and not is_loopback(own_address) else {}
    name = known.get(own_address)
    if name is None:
        return {}
    if joined:
        return {GLOO: name} if all(map(is_loopback, resolve(socket.gethostname())[:1])) else {}
    if any(NCCL in _read(path) for path in ("/etc/nccl.conf", env.get("NCCL_CONF_FILE", "~/.nccl.conf"))):
        return {GLOO: name}
    ambiguous = any(other != name and other.startswith(name) for other in known.values())
    return {GLOO: name, NCCL: f"={name}" if ambiguous else name}


def _read(path: str) -> str:
    try:
        with open(os.path.expanduser(path), errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def resolve(name: str) -> list[str]:
    """Return the IP addresses of a host name, or [] if it does not resolve."""
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(name.strip("[]"), 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def is_own_address(name: str) -> bool:
    """Return whether a host name or address refers to this host."""
    addresses = resolve(name)
    return any(map(is_loopback, addresses)) or not interfaces().keys().isdisjoint(addresses)
