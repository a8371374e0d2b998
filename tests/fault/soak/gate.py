"""Lets a subject's workers rest while no fault and no check needs them."""

import multiprocessing


class Gate:
    """It is open while its pipe holds a message. Unlike an Event, it has no lock to die with."""

    def __init__(self):
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)
        self._is_open = False

    def set(self, is_open):
        if is_open != self._is_open:
            self._writer.send(None) if is_open else self._reader.recv()
        self._is_open = is_open

    def wait(self, seconds):
        self._reader.poll(seconds)
