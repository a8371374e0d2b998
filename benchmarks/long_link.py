"""Runs a command beside two hosts that are far apart: benchmarks/links RATE 2 python long_link.py

The hosts keep their addresses, and what one sends the other is held back on the way. It is done in
user space, with large packets, because not every kernel has netem.
"""

import argparse
import collections
import fcntl
import os
import select
import struct
import subprocess
import threading
import time

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
MTU = 60000


def tunnel_into(host):
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"far", IFF_TUN | IFF_NO_PI))
    shape = f"root tbf rate {os.environ['LINK_RATE']} burst 256k latency 50ms"
    route = f"dev far src 10.77.0.{host + 1} congctl {os.environ['LINK_CONGESTION']}"
    for command in (
        f"ip link set far netns host{host}",
        f"ip -netns host{host} link set far up mtu {MTU}",
        f"ip -netns host{host} route add 10.77.0.{2 - host} {route}",
        f"tc -netns host{host} qdisc add dev far {shape}",
    ):
        subprocess.run(command.split(), check=True)
    # Linux's own 4 MiB holds any one connection to about 70 MB/s here. It is the namespace's own.
    buffers = "net.ipv4.tcp_wmem=4096 16384 33554432"
    subprocess.run(["ip", "netns", "exec", f"host{host}", "sysctl", "-qw", buffers], check=True)
    return device


def carry(ends, delay):
    in_flight = collections.deque()
    while True:
        pause = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for end in select.select(ends, [], [], pause)[0]:
            other = ends[1 - ends.index(end)]
            in_flight.append((time.monotonic() + delay, other, os.read(end, MTU)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(*in_flight.popleft()[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round-trip", type=float, default=0.04, metavar="SECONDS")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    ends = [tunnel_into(host) for host in (0, 1)]
    threading.Thread(target=carry, args=(ends, options.round_trip / 2), daemon=True).start()
    raise SystemExit(subprocess.call(options.command))


if __name__ == "__main__":
    main()
