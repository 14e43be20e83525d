"""A name server that knows no name. Without one, each look-up of an outside name would wait for 20 s."""

import contextlib
import socketserver
import threading

_NO_SUCH_NAME = b"\x81\x83"


class _Denial(socketserver.BaseRequestHandler):
    def handle(self):
        question, server = self.request
        server.sendto(question[:2] + _NO_SUCH_NAME + question[4:], self.client_address)


@contextlib.contextmanager
def denying_every_name(address):
    with socketserver.UDPServer((address, 53), _Denial) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
