"""Two network namespaces with a cable between them: two machines, as far as sockets can tell."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class Namespace:
    name: str
    address: str

    @property
    def prefix(self):
        """Put before a command, this runs it in the namespace as the same process."""
        return ("ip", "netns", "exec", self.name)

    def python(self, code):
        """What the code prints when it is run here."""
        done = subprocess.run([*self.prefix, sys.executable, "-c", code], capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pull_cable(self):
        _ip("-n", self.name, "link", "set", "cable", "down")


@contextmanager
def two_namespaces():
    if os.geteuid() != 0:
        pytest.skip("making network namespaces needs root")
    if not shutil.which("ip"):
        pytest.skip("making network namespaces needs the `ip` command, from iproute2")
    pair = [Namespace(f"shoal-{uuid.uuid4().hex[:8]}", f"10.200.0.{number}") for number in (1, 2)]
    with ExitStack() as stack:
        for each in pair:
            try:
                _ip("netns", "add", each.name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"this machine does not allow network namespaces: {error.stderr.strip()}")
            stack.callback(_ip, "netns", "delete", each.name)
        _ip("-n", pair[0].name, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", pair[1].name)
        for each in pair:
            _ip("-n", each.name, "address", "add", f"{each.address}/24", "dev", "cable")
            for link in "lo", "cable":
                _ip("-n", each.name, "link", "set", link, "up")
        yield pair


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)
