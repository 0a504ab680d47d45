"""Choosing each host's address from what the others could reach.

Every host tries the first, where the store is, and the one before it in a ring. So each is tested from outside, and
the work grows with the number of hosts and not with its square.
"""

import collections

from muster.protocol.commands import Probe, ProbeTarget
from muster.protocol.events import Arrived, Finding, ProbeResult

Problem = tuple[int, Finding]  # with the host that met it


def probes(targets: dict[int, ProbeTarget], master: str | None) -> dict[int, Probe]:
    """`master` is the address that the user gave for the first host, if any."""
    ring = sorted(targets)
    first = targets[0]._replace(addresses=(master,)) if master and 0 in targets else targets[ring[0]]
    plans = {}
    for position, host in enumerate(ring):
        before = ring[position - 1]
        plans[host] = Probe((first,) * (host != ring[0]) + (targets[before],) * (before not in (ring[0], host)))
    return plans


def choose(
    arrived: dict[int, Arrived], sent: dict[int, Probe], reached: dict[int, tuple[ProbeResult, ...]], names: list[str]
) -> tuple[dict[int, str], list[Problem]]:
    first = min(sent)
    problems: list[Problem] = []
    options: dict[int, list[str]] = {}  # what worked for everyone who tried it
    votes: collections.Counter[str] = collections.Counter()
    for host, reaches in reached.items():
        votes.update(reach.address for reach in reaches if reach.host == first)
        for target in sent[host].targets:
            worked = {reach.address for reach in reaches if reach.host == target.host}
            if worked:
                options[target.host] = [a for a in options.get(target.host, target.addresses) if a in worked]
            else:
                problems.append((host, _unreachable(names[target.host], target, arrived[target.host].pinned)))
    if votes and not options[first]:
        text = f"no one address of {names[first]} was reached by all the other hosts"
        problems.append(
            (first, Finding("warning", text, "name the network with GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME"))
        )
    chosen = {
        first: (options.get(first) or [address for address, _ in votes.most_common(1)] or _own(arrived[first]))[0]
    }
    for host in arrived.keys() - {first}:
        # Keep to one network: prefer the address from which this host reached the first.
        sources = [
            reach.source for reach in reached.get(host, ()) if (reach.host, reach.address) == (first, chosen[first])
        ]
        tested = options.get(host, [])
        chosen[host] = ([source for source in sources if source in tested] or tested or sources or _own(arrived[host]))[
            0
        ]
    resolved = (
        reach.resolved for reaches in reached.values() for reach in reaches if reach[:2] == (first, chosen[first])
    )
    return chosen | {first: next(resolved, "") or chosen[first]}, problems


def _own(arrived: Arrived) -> list[str]:
    return [*(arrived.target.addresses if arrived.target else ()), "127.0.0.1"]


def _unreachable(name: str, target: ProbeTarget, pinned: str) -> Finding:
    where = f"at {', '.join(target.addresses[:6])}" if target.addresses else "as it has no address but loopback"
    hint = "ranks connect to each other on any TCP port: check the address, routes and firewall"
    hint = f"{pinned} chooses the interface: correct it or unset it" if pinned else hint
    return Finding("fatal", f"cannot reach {name} {where}", hint)
