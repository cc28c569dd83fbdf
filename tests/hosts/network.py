"""Hosts in network namespaces, on a switch in another. None has a route to anywhere else."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess

from tests.support.sites import unavailable

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
IP, NFT = (shutil.which(name, path=PATH) for name in ("ip", "nft"))


class Host:
    def __init__(self, stack, address=None):
        self.address, self.name, self._stack = address, f"stepwire-{secrets.token_hex(4)}", stack
        made = subprocess.run([IP, "netns", "add", self.name], capture_output=True, text=True)
        if made.returncode:
            unavailable(f"network namespaces need root: {made.stderr.strip()}")
        stack.callback(subprocess.run, [IP, "netns", "delete", self.name], check=True)

    def ip(self, words):
        subprocess.run([IP, "-n", self.name, *words.split()], check=True)

    def start(self, *command, **environment):
        process = subprocess.Popen(
            [IP, "netns", "exec", self.name, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _nft(self, *arguments, rules=None):
        command = [IP, "netns", "exec", self.name, NFT, *arguments]
        return subprocess.run(command, input=rules, stdout=subprocess.PIPE, check=True).stdout

    @contextlib.contextmanager
    def cut_off_from(self, other, verdict):
        """Yields a function that counts the packets that have met the cut."""
        rules = f"""
            table ip cut {{
                counter met {{}}
                chain in {{
                    type filter hook input priority 0
                    ip saddr {other.address} ip protocol tcp counter name met {verdict}
                }}
                chain out {{
                    type filter hook output priority 0
                    ip daddr {other.address} tcp flags & rst == 0 counter name met drop
                }}
            }}
        """
        self._nft("-f", "-", rules=rules.encode())
        listing = ["-j", "list", "counter", "ip", "cut", "met"]
        yield lambda: json.loads(self._nft(*listing))["nftables"][-1]["counter"]["packets"]
        self._nft("delete", "table", "ip", "cut")


@contextlib.contextmanager
def hosts(count):
    if not (IP and NFT):
        unavailable("test hosts need: sudo apt-get install iproute2 nftables")
    with contextlib.ExitStack() as stack:
        switch = Host(stack)
        switch.ip("link add name switch up type bridge")
        made = [Host(stack, f"192.0.2.{number + 1}") for number in range(count)]
        for number, host in enumerate(made):
            switch.ip(f"link add port{number} type veth peer name eth0 netns {host.name}")
            switch.ip(f"link set port{number} master switch up")
            host.ip(f"address add {host.address}/24 dev eth0")
            host.ip("link set eth0 up")
        yield made
