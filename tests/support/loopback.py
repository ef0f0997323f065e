"""Runs a test's HTTP server in a thread."""

import threading
from contextlib import contextmanager


@contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
