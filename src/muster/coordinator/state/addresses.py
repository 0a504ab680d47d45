"""Choosing each host's address from what the other hosts could reach.

Every host tries the first host, which has the TCPStore, and the host before it in a ring. So each host is tested from
outside, and the work grows with the number of hosts and not with its square.
"""

import collections

from muster.protocol.commands import Probe, ProbeTarget
from muster.protocol.events import Arrived, Finding, ProbeResult

Problem = tuple[int, Finding]  # A finding, with the host that ran into it.
Reached = dict[int, tuple[ProbeResult, ...]]  # The connections that each host was able to make.


def probes(targets: dict[int, ProbeTarget], master: str | None) -> dict[int, Probe]:
    """Return which hosts each host is to try. `master` is the address that the user gave for the first host, if any."""
    ring = sorted(targets)
    first = targets[0]._replace(addresses=(master,)) if master and 0 in targets else targets[ring[0]]
    result = {}
    for position, host in enumerate(ring):
        before = ring[position - 1]
        to_try = [] if host == ring[0] else [first]
        if before not in (ring[0], host):
            to_try.append(targets[before])
        result[host] = Probe(tuple(to_try))
    return result


def choose(
    arrived: dict[int, Arrived], sent: dict[int, Probe], reached: Reached, names: list[str]
) -> tuple[dict[int, str], list[Problem]]:
    """Return each host's address, and the findings about hosts that could not be reached."""
    first = min(sent)
    working, problems = _working_addresses(arrived, sent, reached, names)
    to_first = [result for results in reached.values() for result in results if result.host == first]
    if to_first and not working[first]:
        text = f"no one address of {names[first]} was reached by all the other hosts"
        hint = "name the network with GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME"
        problems.append((first, Finding("warning", text, hint)))
    most_reached = [address for address, _ in collections.Counter(each.address for each in to_first).most_common(1)]
    master = (working.get(first) or most_reached or _own_addresses(arrived[first]))[0]
    chosen = {
        host: _on_masters_network(arrived[host], working.get(host, []), reached.get(host, ()), first, master)
        for host in arrived.keys() - {first}
    }
    resolved = next((each.resolved for each in to_first if each.address == master), "")
    return chosen | {first: resolved or master}, problems


def _working_addresses(
    arrived: dict[int, Arrived], sent: dict[int, Probe], reached: Reached, names: list[str]
) -> tuple[dict[int, list[str]], list[Problem]]:
    """Return the addresses of each host that worked for every host which reached it at all."""
    working: dict[int, list[str]] = {}
    problems: list[Problem] = []
    for host, results in reached.items():
        for target in sent[host].targets:
            if worked := {result.address for result in results if result.host == target.host}:
                working[target.host] = [each for each in working.get(target.host, target.addresses) if each in worked]
            else:
                problems.append((host, _unreachable(names[target.host], target, arrived[target.host].pinned)))
    return working, problems


def _on_masters_network(
    host: Arrived, working: list[str], results: tuple[ProbeResult, ...], first: int, master: str
) -> str:
    """Prefer the address from which the host reached the first host, so that the job keeps to one network."""
    sources = [result.source for result in results if result.host == first and result.address == master]
    tested_sources = [source for source in sources if source in working]
    return (tested_sources or working or sources or _own_addresses(host))[0]


def _own_addresses(host: Arrived) -> list[str]:
    return [*(host.target.addresses if host.target else ()), "127.0.0.1"]


def _unreachable(name: str, target: ProbeTarget, pinned: str) -> Finding:
    where = f"at {', '.join(target.addresses[:6])}" if target.addresses else "as it has no address but loopback"
    hint = "ranks connect to each other on any TCP port: check the address, routes and firewall"
    hint = f"{pinned} chooses the interface: correct it or unset it" if pinned else hint
    return Finding("fatal", f"cannot reach {name} {where}", hint)
