"""The HTTP server: its socket, its token, and the queue to the thread that drives the `Lab`."""

import io
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from http import HTTPMethod
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self, cast

import numpy as np
from flask import Flask, Response, request
from pydantic import ValidationError
from waitress import create_server, wasyncore
from werkzeug.exceptions import HTTPException

from holo_lab.app.lab import Lab
from holo_lab.core.errors import HoloLabError, InputError, JobCancelledError, StorageError
from holo_lab.core.jobs import Job
from holo_lab.ui.remote.client import NPY_MEDIA_TYPE
from holo_lab.ui.remote.commands import ENDPOINTS, Endpoint, RemoteCommands, Reply
from holo_lab.ui.remote.request_models import BinaryRequest, RequestModel

MAX_REQUEST_BYTES = 16 * 2**20
_MIN_TOKEN_LENGTH = 16
HttpResponse = tuple[dict[str, Any] | Response, int]

_logger = logging.getLogger(__name__)


class RemoteServer:
    """A server on the loopback interface, which accepts requests while its context is active.

    Commands are queued until a thread calls `process_commands`.

    Args:
        lab: The lab on which commands run.
        port: The TCP port, or 0 for any free one.
    """

    def __init__(self, lab: Lab, port: int) -> None:
        self._lab, self.token_file = lab, lab.workspace.token_file
        self._token = _load_or_create_token(self.token_file)
        self._command_queue: SimpleQueue[tuple[str, Callable[[RemoteCommands], Reply], Future]] = SimpleQueue()
        self._is_closed = False
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on port {port} ({error}). Choose another port.") from error
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._sockets: dict[int, Any] = {}
        self._http_server: Any = create_server(
            self._create_app(), self._sockets, sockets=[listener], max_request_body_size=MAX_REQUEST_BYTES
        )
        self._thread = threading.Thread(target=self._http_server.run, name="holo-lab remote", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._http_server.task_dispatcher.shutdown()
        self._http_server.trigger.pull_trigger(partial(wasyncore.close_all, self._sockets))
        self._thread.join()

    def process_commands(
        self,
        job: Job,
        on_idle: Callable[[], object] = lambda: None,
        on_command: Callable[[str, Exception | None], object] = lambda name, error: None,
    ) -> None:
        """Execute queued commands in order until `job` is cancelled.

        Args:
            job: Reports progress, and ends the loop.
            on_idle: Called after each 0.25 s without a command.
            on_command: Receives each command's name and its error, if any, once it has been answered.
        """
        commands = RemoteCommands(self._lab, job)
        while not job.cancelled:
            try:
                name, command, reply = self._command_queue.get(timeout=0.25)
            except Empty:
                on_idle()
                continue
            try:
                reply.set_result(command(commands))
            except Exception as error:  # reported to the client; the server keeps running and the traps stay
                _logger.warning("Remote command failed with %s: %s", type(error).__name__, error)
                reply.set_exception(error)
            on_command(name, cast(Exception | None, reply.exception()))
        commands.disarm_sequence(RequestModel())

    def _create_app(self) -> Flask:
        app = Flask(__name__, static_folder=None)
        app.before_request(self._check_token)
        for name, endpoint in ENDPOINTS.items():
            app.add_url_rule(f"/{name}", name, partial(self._handle_request, endpoint), methods=[endpoint.http_method])
        app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
        return app

    def _check_token(self) -> HttpResponse | None:
        if secrets.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {self._token}".encode()):
            return None
        return {
            "error": 'Send the header "Authorization: Bearer TOKEN", '
            f"with the text of the workspace's {self.token_file.name}."
        }, 401

    def _handle_request(self, endpoint: Endpoint) -> HttpResponse:
        model = endpoint.request_model
        try:
            if endpoint.http_method is HTTPMethod.GET:
                parameters = model.model_validate(request.args.to_dict())
            elif issubclass(model, BinaryRequest):
                parameters = model.model_validate({**request.args.to_dict(), "pixels": _decode_npy(request.get_data())})
            else:
                parameters = model.model_validate_json(request.get_data() or b"{}")
        except InputError as error:
            return {"error": str(error)}, 400
        except ValidationError as error:
            first_error = error.errors()[0]
            return {"error": f"{'.'.join(map(str, first_error['loc'])) or 'The request'}: {first_error['msg']}."}, 400
        reply: Future = Future()
        self._command_queue.put((request.path, lambda commands: commands.run_command(endpoint, parameters), reply))
        while not (reply.done() or self._is_closed):
            with suppress(TimeoutError):
                reply.exception(0.1)
        if not reply.done() or isinstance(exception := reply.exception(), JobCancelledError):
            return {"error": "Remote control has been turned off."}, 503
        if isinstance(exception, HoloLabError):
            return {"error": str(exception)}, 400 if isinstance(exception, InputError) else 409
        if isinstance(result := reply.result(), np.ndarray):
            np.save(file := io.BytesIO(), result)
            return Response(file.getvalue(), mimetype=NPY_MEDIA_TYPE), 200
        return {"simulated": self._lab.simulated, **result}, 200


def _decode_npy(content: bytes) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except (ValueError, MemoryError, OverflowError) as error:
        raise InputError(f"The body is not a .npy file of numbers ({error}). Write it with numpy.save.") from error


def _load_or_create_token(path: Path) -> str:
    try:
        with suppress(FileExistsError), open(path, "x", opener=partial(os.open, mode=0o600)) as file:
            file.write(secrets.token_urlsafe(32))
        token = path.read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise StorageError(f"Cannot use {path}: {error.strerror}. Check the directory's permissions.") from error
    if len(token) < _MIN_TOKEN_LENGTH or not token.isascii():
        raise InputError(
            f"{path} must hold {_MIN_TOKEN_LENGTH} or more ASCII characters. Delete it to get a new token."
        )
    return token
