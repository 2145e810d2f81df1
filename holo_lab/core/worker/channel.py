"""Synchronous remote calls between two processes, over a pair of pipes. A call may call back, to any depth.

Arguments and results are pickled. What cannot be copied stays in its process, and the peer receives a `RemoteObject`:
a `Job`, a closure, a bound method, a `partial`, an object given to `share_by_reference`, and every function, class and
instance that a module in `Channel.resident_modules` defines.
"""

import io
import logging
import pickle
import threading
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from itertools import count
from queue import SimpleQueue
from types import FunctionType, MethodType
from typing import IO, Any, Literal, NamedTuple, TypeVar

from holo_lab.core import errors
from holo_lab.core.errors import HoloLabError
from holo_lab.core.jobs import Job

T = TypeVar("T")
_MessageKind = Literal["request", "result", "error"]
_shared_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class ChannelClosedError(HoloLabError):
    """The peer process has ended."""


class _Envelope(NamedTuple):
    """A message. The raw buffers of its arrays follow it on the pipe, so that pickling copies none."""

    kind: _MessageKind
    body: bytes
    buffer_sizes: list[int]
    released_handles: list[int]
    log_records: list[logging.LogRecord]


def share_by_reference(value: T) -> T:
    """Return `value`, and make channels send a `RemoteObject` for it instead of a copy."""
    _shared_objects[id(value)] = value
    return value


def is_orphaned(value: object) -> bool:
    """Return whether `value` is a `RemoteObject` whose process has ended."""
    return isinstance(value, RemoteObject) and value._channel.is_closed


class RemoteObject:
    """A proxy that forwards calls and attribute reads to an object in the peer process, and keeps it alive there."""

    def __init__(self, channel: "Channel", handle: int) -> None:
        self._channel, self._handle = channel, handle
        weakref.finalize(self, channel.released_handles.put, handle)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._channel.call_function(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value, is_method = self._channel.call_function(_read_attribute, self, name)
        if is_method:
            setattr(self, name, value)  # saves one round trip in each later call
        return value


def _read_attribute(owner: object, name: str) -> tuple[object, bool]:
    return (value := getattr(owner, name)), isinstance(value, MethodType)


class Channel:
    """One end of the connection. Calls from several threads are serialized.

    Args:
        reader: The buffered pipe from the peer.
        writer: The buffered pipe to the peer.

    Attributes:
        resident_modules: The names of the modules that the peer must not import.
        released_handles: The handles of collected proxies, which the next message releases in the peer.
        log_records: Records that the next message passes to the peer's loggers.
        is_closed: Whether a pipe has failed or reached its end.
    """

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer, self._lock = reader, writer, threading.RLock()
        self._exported: dict[int, object] = {}
        self._handles = count()
        self.resident_modules: set[str] = set()
        self.released_handles: SimpleQueue[int] = SimpleQueue()
        self.log_records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        self.is_closed = False

    def call_function(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """Run `function` in the peer, serve its callbacks on this thread, and return its result or raise its error."""
        with self._lock:
            self._write_message("request", *self._serialize_value((function, args, kwargs)))
            kind, load_value = self.serve_requests()
            if kind == "error":
                raise load_value()
            return load_value()

    def serve_requests(self) -> tuple[_MessageKind, Callable[[], Any]]:
        """Answer requests until a reply arrives, and return its kind and the function that deserializes it."""
        while True:
            kind, load_value = self._read_message()
            if kind != "request":
                return kind, load_value
            self._answer_request(load_value)

    def _answer_request(self, load_request: Callable[[], Any]) -> None:
        kind: _MessageKind = "result"
        try:
            function, args, kwargs = load_request()
            reply = self._serialize_value(function(*args, **kwargs))
        except Exception as error:
            kind, reply = "error", self._serialize_value(_convert_to_portable_error(error))
        self._write_message(kind, *reply)

    def _serialize_value(self, value: object) -> tuple[bytes, list[memoryview]]:
        buffers: list[pickle.PickleBuffer] = []
        _ReferencePickler(file := io.BytesIO(), self, buffers.append).dump(value)
        return file.getvalue(), [buffer.raw() for buffer in buffers]

    def _write_message(self, kind: _MessageKind, body: bytes, buffers: list[memoryview]) -> None:
        sizes = [buffer.nbytes for buffer in buffers]
        envelope = _Envelope(kind, body, sizes, _drain_queue(self.released_handles), _drain_queue(self.log_records))
        try:
            pickle.dump(envelope, self._writer)
            self._writer.writelines(buffers)
            self._writer.flush()
        except (OSError, ValueError) as error:  # ValueError: the pipe is closed at this end
            raise self._mark_closed() from error

    def _read_message(self) -> tuple[_MessageKind, Callable[[], Any]]:
        try:
            envelope: _Envelope = pickle.load(self._reader)
            buffers = [bytearray(size) for size in envelope.buffer_sizes]
            if any(self._reader.readinto(buffer) < len(buffer) for buffer in buffers):  # type: ignore[attr-defined]
                raise EOFError
        except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
            raise self._mark_closed() from error
        for record in envelope.log_records:
            logging.getLogger(record.name).handle(record)

        def load_value() -> Any:
            try:
                return _ReferenceUnpickler(io.BytesIO(envelope.body), self, buffers).load()
            finally:  # only now, because the body may refer to a proxy that was collected after its serialization
                for handle in envelope.released_handles:
                    del self._exported[handle]

        return envelope.kind, load_value

    def _mark_closed(self) -> ChannelClosedError:
        self.is_closed = True
        self._exported.clear()
        return ChannelClosedError(
            "The worker process for long computations has ended unexpectedly; the usual cause is a lack of memory. "
            "Stored data is intact. Try again, which starts a new process."
        )

    def _reduce_reference(self, value: object) -> Any:
        if isinstance(value, RemoteObject):
            if value._channel is not self:
                raise value._channel._mark_closed()
            return _load_reference, (value._handle, True)
        if (
            isinstance(value, Job | MethodType | partial)
            or (isinstance(value, FunctionType) and "<" in value.__qualname__)
            or _shared_objects.get(id(value)) is value
            or getattr(value, "__module__", None) in self.resident_modules
        ):
            self._exported[handle := next(self._handles)] = value
            return _load_reference, (handle, False)
        return NotImplemented

    def _resolve_reference(self, handle: int, is_local: bool) -> object:
        return self._exported[handle] if is_local else RemoteObject(self, handle)


def _load_reference(handle: int, is_local: bool) -> object:
    """A placeholder in pickles, for which `_ReferenceUnpickler` substitutes its channel's `_resolve_reference`."""
    raise pickle.UnpicklingError(f"The reference {handle} (is_local={is_local}) can be loaded only by its channel.")


class _ReferencePickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], channel: Channel, on_buffer: Callable[[pickle.PickleBuffer], None]) -> None:
        super().__init__(file, protocol=5, buffer_callback=on_buffer)
        self._channel = channel

    def reducer_override(self, value: object) -> Any:
        return self._channel._reduce_reference(value)


class _ReferenceUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], channel: Channel, buffers: list[bytearray]) -> None:
        super().__init__(file, buffers=buffers)
        self._channel = channel

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _load_reference.__name__):
            return self._channel._resolve_reference
        return super().find_class(module, name)


def _convert_to_portable_error(error: Exception) -> Exception:
    """Return `error` as a built-in or `core.errors` type, which needs no import, with its traceback as a note."""
    base = next(kind for kind in type(error).__mro__ if kind.__module__ in ("builtins", errors.__name__))
    if isinstance(error, HoloLabError):
        return base(error.message, error.remedy)
    if isinstance(error, OSError) and error.errno:
        portable_error = base(error.errno, error.strerror, error.filename)
    else:  # a UnicodeError's subclasses cannot be constructed from a message
        portable_error = (UnicodeError if isinstance(error, UnicodeError) else base)(str(error))
    portable_error.add_note("In the peer process:\n" + "".join(traceback.format_exception(error)))
    return portable_error


def _drain_queue(queue: SimpleQueue[T]) -> list[T]:
    return [queue.get() for _ in range(queue.qsize())]
