"""A client of a server that each test starts on a free port of the loopback interface."""

import threading
from urllib.parse import urlsplit

import pytest

from holo_lab import Job, RemoteClient
from holo_lab.ui.remote.server import RemoteServer


@pytest.fixture
def client(whole_panel_lab):
    with RemoteServer(whole_panel_lab, 0) as server:
        worker = threading.Thread(target=server.process_commands, args=[job := Job()])
        worker.start()
        yield RemoteClient(server.token_file, urlsplit(server.url).port, timeout_s=120)
        job.cancel()
        worker.join()
