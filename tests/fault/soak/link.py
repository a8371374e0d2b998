"""One worker's way to the server: a TCP relay on loopback that can stall at a chosen byte.

Unlike support.relay, it outlasts the server, and leaves what happens at that byte to its caller. A
client shares memory only if it has dialled the server's own port, so each link listens on that
port, at a loopback address of its own. A stall then holds up the messages about the shared bytes.
"""

import contextlib
import math
import socket
import threading

UP, DOWN = 0, 1


class Link:
    def __init__(self, number, port):
        self._server_address, host = ("127.0.0.1", port), f"127.0.0.{2 + number}"
        self._listener = socket.create_server((host, port))
        self.address = f"{host}:{port}"
        self._allowance = [math.inf, math.inf]
        self._connections = set()
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def stalled(self):
        return not self._flowing.is_set()

    def stall_after(self, direction, size):
        """From then on nothing passes either way, not even the news that one end has closed."""
        self._allowance[direction] = size

    def resume(self):
        self._flowing.set()

    def cut(self):
        """Drops the connections, with what they hold."""
        for ends in self._connections.copy():
            _shut(ends)
        self.resume()

    def _accept(self):
        while True:
            worker = self._listener.accept()[0]
            threading.Thread(target=self._serve, args=(worker,), daemon=True).start()

    def _serve(self, worker):
        with worker, socket.socket() as server, contextlib.suppress(OSError):
            self._flowing.wait()
            server.connect(self._server_address)
            ends = worker, server
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._connections.add(ends)
            down = threading.Thread(target=self._pass, args=(DOWN, ends), daemon=True)
            down.start()
            self._pass(UP, ends)
            down.join()
            self._connections.remove(ends)

    def _pass(self, direction, ends):
        source, target = ends[direction], ends[1 - direction]
        buffer = memoryview(bytearray(1 << 18))
        with contextlib.suppress(OSError):
            while data := buffer[: source.recv_into(buffer)]:
                self._flowing.wait()
                if (allowed := self._allowance[direction]) < len(data):
                    target.sendall(data[:allowed])
                    data = data[allowed:]
                    self._allowance[direction] = math.inf
                    self._flowing.clear()
                    self._flowing.wait()
                elif allowed < math.inf:
                    self._allowance[direction] = allowed - len(data)
                target.sendall(data)
        self._flowing.wait()
        _shut(ends)


def _shut(ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
