"""A client for `holo-lab serve`. It needs only numpy, so this file can be copied into a sequencer's environment."""

import io
import json
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np

NPY_MEDIA_TYPE = "application/x-npy"
_SPOT_LIST_FIELDS = ("spots", "to", "add", "centres")
_BEAM_OPTIONS = ("unit", "window", "fidelity", "measure", "feedback")


class RemoteError(Exception):
    """The server refused a request. `status` is the HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class RemoteClient:
    """Sends commands to the server on this computer.

    Args:
        token_file: The file `remote-token` in the server's workspace.
        port: The server's port.
        timeout_s: The longest wait for an answer.
    """

    def __init__(self, token_file: str | Path, port: int = 8765, timeout_s: float = 600.0) -> None:
        self._token = Path(token_file).expanduser().read_text("utf-8-sig").strip()
        self._port, self._timeout_s = port, timeout_s

    def get_status(self) -> dict[str, Any]:
        """Return the answer to `/status`."""
        return self._send_request("GET", "status")

    def list_arrays(self) -> list[str]:
        """Return the names of the workspace's arrays."""
        return self._send_request("GET", "arrays")["arrays"]

    def send_command(self, name: str, /, **fields: Any) -> dict[str, Any]:
        """Post `fields` to the command `name`, and return its answer.

        Values may be numpy arrays. A list of spots may also be rows of (x, y) or (x, y, z).
        """
        for key in fields.keys() & _SPOT_LIST_FIELDS:
            fields[key] = [
                s if isinstance(s, dict) else dict(zip("xyz"[: len(s)], s, strict=True)) for s in fields[key]
            ]
        return self._send_request("POST", name, body=_encode_json(fields))

    def show_beam(self, kind: str, centres: Any = None, **fields: Any) -> dict[str, Any]:
        """Show a standard beam at (x, y), or at each of a list of spots, and return the metrics.

        `fields` holds the other fields of `/beam` and the beam's parameters, such as `l=2`.
        """
        options = {name: fields.pop(name) for name in fields.keys() & _BEAM_OPTIONS}
        if centres is not None:
            options["centres"] = [centres] if len(centres) and np.isscalar(centres[0]) else centres
        return self.send_command("beam", kind=kind, parameters=fields, **options)

    def show_field(self, field: np.ndarray, **query: Any) -> dict[str, Any]:
        """Show the complex `field` (rows, columns), and return the metrics. `query` holds the fields of `/field`."""
        return self._send_request("POST", "field", query, _encode_array(field), NPY_MEDIA_TYPE)

    def show_shape(self, image: np.ndarray, **query: Any) -> dict[str, Any]:
        """Show the intensity `image`, or a stack of them, and return the metrics. `query` is that of `/shape`."""
        return self._send_request("POST", "shape", query, _encode_array(image), NPY_MEDIA_TYPE)

    def capture_z_stack(self, z: Any, **fields: Any) -> np.ndarray:
        """Return the images (planes, rows, columns) at the depths `z`. `fields` holds the others of `/z-stack`."""
        return self._send_request("POST", "z-stack", body=_encode_json({"z": z, **fields}))

    def capture_frame(self, **query: float) -> np.ndarray:
        """Return a raw frame of the bench's camera. `query` holds the fields of `/frame`."""
        return self._send_request("GET", "frame", {**query, "format": "npy"})

    def fit_detector(self, frames: np.ndarray, **query: Any) -> dict[str, Any]:
        """Fit the server's occupancy detector to fluorescence `frames`. `query` holds the fields of `/detector`."""
        return self._send_request("POST", "detector", query, _encode_array(frames), NPY_MEDIA_TYPE)

    def detect_atoms(self, frame: np.ndarray) -> np.ndarray:
        """Return whether each trap holds an atom in the fluorescence `frame`."""
        answer = self._send_request("POST", "occupancy", None, _encode_array(frame), NPY_MEDIA_TYPE)
        return np.array(answer["occupancy"], bool)

    def _send_request(
        self,
        method: str,
        name: str,
        query: dict[str, Any] | None = None,
        body: bytes | None = None,
        media_type: str = "application/json",
    ) -> Any:
        connection = HTTPConnection("127.0.0.1", self._port, self._timeout_s)
        try:
            headers = {"Authorization": f"Bearer {self._token}", "Content-Type": media_type}
            connection.request(method, f"/{name}?{_encode_query(query or {})}", body, headers)
            response = connection.getresponse()
            content, content_type = response.read(), response.headers.get_content_type()
        finally:
            connection.close()
        if response.status != 200:
            is_json = content_type == "application/json"
            raise RemoteError(response.status, json.loads(content)["error"] if is_json else response.reason)
        return np.load(io.BytesIO(content)) if content_type == NPY_MEDIA_TYPE else json.loads(content)


def _encode_json(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, default=lambda value: value.tolist()).encode()


def _encode_query(query: dict[str, Any]) -> str:
    return urlencode({key: ",".join(map(str, np.ravel(value))) for key, value in query.items() if value is not None})


def _encode_array(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()
