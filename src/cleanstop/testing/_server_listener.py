"""The server's listening socket, and a thread for each client."""

import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack

from cleanstop.testing._server_socket import Connection, Selector


class Listener:
    """Listens on loopback until `close()`, calling `serve` in a new thread for each client."""

    def __init__(self, serve: Callable[[Connection], None]) -> None:
        self._serve = serve
        self._stopping = threading.Event()
        self._clients: list[threading.Thread] = []
        with ExitStack() as sockets:
            self._sock = sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
            self._sock.setblocking(False)
            self.port: int = self._sock.getsockname()[1]
            # Closing the trigger leaves the signal readable for good, which wakes every thread.
            self._signal, self._trigger = map(sockets.enter_context, socket.socketpair())
            self._thread = threading.Thread(target=self._accept, name="FlakyServer", daemon=True)
            self._thread.start()
            self._sockets = sockets.pop_all()

    def close(self) -> None:
        """Return once every thread has ended and every socket is closed."""
        with self._sockets:
            self._stopping.set()
            self._trigger.close()
            self._thread.join()
            for thread in self._clients:
                thread.join()

    def _accept(self) -> None:
        with Selector() as selector:
            selector.register(self._sock, selectors.EVENT_READ)
            selector.register(self._signal, selectors.EVENT_READ)
            while selector.select() and not self._stopping.is_set():
                try:
                    sock, _ = self._sock.accept()
                except OSError:  # the client has left already, or descriptors have run out for now
                    self._stopping.wait(0.001)
                    continue
                connection = Connection(sock, self._signal, self._stopping)
                thread = threading.Thread(
                    target=self._serve, args=(connection,), name="FlakyServer client", daemon=True
                )
                thread.start()
                self._clients = [*filter(threading.Thread.is_alive, self._clients), thread]
