"""A substitute for `WorkerProcess` that pickles every call as it does, but shares this process's imports."""

import os
import threading

from holo_lab.core.worker.channel import Channel
from holo_lab.core.worker.process import serve_channel


class WorkerThread:
    def __init__(self):
        (request_reader, request_writer), (reply_reader, reply_writer) = _open_pipe(), _open_pipe()
        self._pipes = request_writer, reply_reader, request_reader, reply_writer
        self._channel = Channel(reply_reader, request_writer)
        self._thread = threading.Thread(target=serve_channel, args=[Channel(request_reader, reply_writer)], daemon=True)
        self._thread.start()

    def get_channel(self):
        return self._channel

    def close(self):
        self._pipes[0].close()
        self._thread.join()
        for pipe in self._pipes:
            pipe.close()


def _open_pipe():
    read_fd, write_fd = os.pipe()
    return os.fdopen(read_fd, "rb"), os.fdopen(write_fd, "wb")
