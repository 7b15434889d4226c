"""Which addresses a router should be linked to: those that its --shard names resolve to, and their pods."""

import asyncio
import ipaddress
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shoal.transport import join_address

RESOLVE_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Target:
    host_name: str  # What was resolved, which is the name that a certificate has.
    is_given: bool  # By --shard, and not by another shard of its pod.


class Discovery:
    def __init__(self, names: Iterable[str]) -> None:
        self.unresolved: dict[str, str] = {}  # Why, for each name that has never had an address.
        self._given = tuple(dict.fromkeys(names))
        self._answers: dict[str, list[str]] = {}
        # What each given address last said of its pod: all its addresses, and its own among them.
        self._pods: dict[str, tuple[Sequence[str], Sequence[str]]] = {}

    def note_pod(self, address: str, pod_addresses: Sequence[str], pod_index: int) -> None:
        self._pods[address] = list(pod_addresses), pod_addresses[pod_index : pod_index + 1]

    async def targets(self) -> dict[str, Target]:
        given = await self._resolve_all(self._given, is_given=True)
        self._pods = {address: pod for address, pod in self._pods.items() if address in given}
        known = {name for _, own in self._pods.values() for name in own}
        others = [name for names, _ in self._pods.values() for name in names if name not in known]
        learnt = await self._resolve_all(dict.fromkeys(others), is_given=False)
        names = {*self._given, *others}
        self._answers = {name: answer for name, answer in self._answers.items() if name in names}
        self.unresolved = {name: why for name, why in self.unresolved.items() if name in names}
        return given | {address: target for address, target in learnt.items() if address not in given}

    async def _resolve_all(self, names: Iterable[str], is_given: bool) -> dict[str, Target]:
        await asyncio.gather(*map(self._refresh, names))
        return {
            address: Target(name.rpartition(":")[0].strip("[]"), is_given)
            for name in names
            for address in self._answers.get(name, ())
        }

    async def _refresh(self, name: str) -> None:
        """A failure keeps the last answer: trouble with DNS must not take a fleet down."""
        host, _, port = name.rpartition(":")
        try:
            async with asyncio.timeout(RESOLVE_TIMEOUT_S):
                self._answers[name] = [join_address(ip, int(port)) for ip in await resolve(host.strip("[]"))]
            self.unresolved.pop(name, None)
        except (OSError, ValueError) as error:
            if name not in self._answers:
                self.unresolved[name] = f"its name does not resolve ({str(error) or 'no answer from DNS'})"


async def resolve(host: str) -> list[str]:
    """Of a name with both kinds of address, only the IPv4 ones count, or each shard would appear twice."""
    try:
        return [str(ipaddress.ip_address(host))]
    except ValueError:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    found = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return sorted({str(entry[4][0]) for entry in found})
