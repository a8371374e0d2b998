"""Loopback ports that nothing else on the machine can take, even while no server listens there."""

import collections
import socket

# A port is held for this many later ones, which is longer than any test lasts.
_MOST_HELD = 256
_held = collections.deque()


def reserve_port():
    """Returns a free port, on which a server may listen, stop and listen again.

    Linux gives a bound port to no outgoing connection, and to no program that asks for any free
    one. A server that sets SO_REUSEADDR may still take it by number, because this socket never
    listens.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _held.append(holder)
    if len(_held) > _MOST_HELD:
        _held.popleft().close()
    return holder.getsockname()[1]


def reserve_address():
    return f"127.0.0.1:{reserve_port()}"
