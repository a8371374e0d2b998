"""A TCP relay on loopback that can drop its connections after so many bytes."""

import contextlib
import math
import socket
import threading

UP, DOWN = 0, 1


def _family_and_address(text):
    host, _, port = text.rpartition(":")
    return (socket.AF_INET, (host, int(port))) if host else (socket.AF_UNIX, text)


class Relay:
    def __init__(self, address, listen="127.0.0.1:0"):
        """Each end is HOST:PORT, or the path of a Unix socket."""
        self._server = _family_and_address(address)
        family, own = _family_and_address(listen)
        self._listener = socket.create_server(own, family=family)
        self._allowance = [math.inf, math.inf]
        self._lock, self._later_cuts = threading.Lock(), []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.cuts = 0
        self._may_cut = threading.Event()
        self._may_cut.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_after(self, direction, size, then=()):
        """`then` has further directions and sizes. Each counts from the cut before it."""
        with self._lock:
            self._allowance[direction], self._later_cuts = size, list(then)

    def stall_after(self, direction, size):
        self._may_cut.clear()
        self.cut_after(direction, size)

    def cut(self):
        """Ends a stall."""
        self._may_cut.set()

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller = self._listener.accept()[0]
                ends = caller, socket.socket(self._server[0])
                if ends[1].connect_ex(self._server[1]):
                    for end in ends:
                        end.close()
                    continue
                for direction in (UP, DOWN):
                    threading.Thread(target=self._pass, args=(direction, ends), daemon=True).start()

    def _is_cut_due(self, direction, size):
        with self._lock:
            self._allowance[direction] -= size
            if self._allowance[direction] >= 0:
                return False
            self._allowance[direction] = math.inf
            if self._later_cuts:
                direction, size = self._later_cuts.pop(0)
                self._allowance[direction] = size
            self.cuts += 1
            return True

    def _pass(self, direction, ends):
        with contextlib.suppress(OSError):
            while data := ends[direction].recv(65536):
                if self._is_cut_due(direction, len(data)):
                    self._may_cut.wait()
                    break
                ends[1 - direction].sendall(data)
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
