"""Tells Gloo which network interface reaches the other machines."""

import os
import socket
import struct
import sys
from contextlib import suppress

_LOOPBACK = {"linux": "lo", "darwin": "lo0"}
_SIOCGIFADDR = 0x8915  # From Linux's sockios.h.
_ELSEWHERE = "192.0.2.255"  # No machine has it (RFC 5737), so it goes by the default route.


def choose_interface() -> None:
    """Gloo takes the address of the machine's own name, which is often 127.0.1.1."""
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform not in _LOOPBACK:
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        os.environ["GLOO_SOCKET_IFNAME"] = _LOOPBACK[sys.platform]
        return
    for target in (os.environ.get("MASTER_ADDR", _ELSEWHERE), _ELSEWHERE):
        if (name := _interface_towards(target)) not in (None, "lo"):
            os.environ["GLOO_SOCKET_IFNAME"] = str(name)
            return


def _interface_towards(target: str) -> str | None:
    """It asks the routing table. Connecting a UDP socket sends nothing."""
    if sys.platform != "linux":
        return None
    import fcntl

    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if answer[20:24] == own:
                    return name
    return None
