"""A TCP relay on loopback, through which a test delays or cuts one worker's connection."""

import socket
import threading
from contextlib import suppress


class Relay:
    """Use it as `with Relay(daemon.address) as relay`, and give the worker `relay.address`."""

    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._flowing, self._accepting, self._sockets = threading.Event(), True, []
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self):
        """Keep connections open, but pass nothing on until `resume`."""
        self._flowing.clear()

    def cut(self):
        """Break every connection, and refuse new ones until `resume`."""
        self._accepting = False
        while self._sockets:
            _close(self._sockets.pop())

    def resume(self):
        self._accepting = True
        self._flowing.set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cut()
        self._flowing.set()
        _close(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    _close(near)
                    continue
                self._sockets += near, far
                if not self._accepting:
                    self.cut()
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._flowing.wait()
                sink.sendall(data)
        _close(sink)


def _close(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
