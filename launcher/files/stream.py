"""A connection for files: messages as lines of JSON, and contents as raw bytes.

A file's contents are pieces, each after its length, and then a mark and the SHA-256 of the whole.
Whoever is slow to reply sends signs of life meanwhile, so silence always means a broken link.
"""

import contextlib
import hashlib
import hmac
import io
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import IO, TypeVar, cast

from launcher.model import file_protocol as f
from launcher.model.files import FilePeer
from launcher.model.protocol import LINE_LIMIT, PROTOCOL
from launcher.model.records import Garbled

T = TypeVar("T")
PIECE, BUFFER = 1 << 20, 1 << 16
SILENT_AFTER = 30
_BETWEEN_SIGNS_OF_LIFE = 2
_TO_CONNECT = 5
_GREETING_LIMIT = 1000
_LENGTH = struct.Struct("!i")
_WHOLE, _GONE, _STILL_THERE = -1, -2, 0


class Refusal(Exception):
    """The other end has answered `Failed`."""

    def __init__(self, problem: str, is_passing: bool = False) -> None:
        super().__init__(problem)
        self.is_passing = is_passing


class Stream:
    """Its methods raise OSError when the link breaks. Then it is of no further use."""

    def __init__(
        self, reader: io.BufferedReader, writer: IO[bytes], sock: socket.socket | None = None
    ) -> None:
        self.reader, self.writer, self.socket = reader, writer, sock

    @classmethod
    def on(cls, sock: socket.socket) -> "Stream":
        sock.settimeout(SILENT_AFTER)
        reader = cast(io.BufferedReader, sock.makefile("rb", BUFFER))
        return cls(reader, cast(IO[bytes], sock.makefile("wb", BUFFER)), sock)

    def interrupt(self) -> None:
        """From another thread: make whatever waits on it fail now."""
        if self.socket:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self.reader.close()
        with contextlib.suppress(OSError):
            self.writer.close()
        if self.socket:
            self.socket.close()

    # Messages.

    def send(self, message: f.FileMessage) -> None:
        self.writer.write(f.FILE_CODEC.encode(message))
        self.writer.flush()

    def receive(self, limit: int = LINE_LIMIT) -> f.FileMessage:
        while (line := self.reader.readline(limit)) == b"\n":
            pass
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection was lost")
        try:
            return f.FILE_CODEC.decode(line)
        except Garbled as error:
            raise ConnectionError(f"it sent something unreadable ({error})") from None

    def wait_for_a_request(self) -> f.FileMessage:
        """For any length of time."""
        if self.socket:
            self.socket.settimeout(None)
            self.reader.peek(1)
            self.socket.settimeout(SILENT_AFTER)
        return self.receive()

    def expect(self, kind: type[T]) -> T:
        """Raises Refusal too."""
        reply = self.receive()
        if isinstance(reply, f.Failed):
            raise Refusal(reply.problem, reply.is_passing)
        if not isinstance(reply, kind):
            raise ConnectionError(f"it sent {type(reply).__name__} out of turn")
        return reply

    def ask(self, request: f.FileMessage, kind: type[T]) -> T:
        self.send(request)
        return self.expect(kind)

    @contextlib.contextmanager
    def showing_life(self) -> Iterator[None]:
        """For work on a reply. Nothing else may be written meanwhile."""
        is_done = threading.Event()

        def show() -> None:
            with contextlib.suppress(OSError):
                while not is_done.wait(_BETWEEN_SIGNS_OF_LIFE):
                    self.writer.write(b"\n")
                    self.writer.flush()

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    # Contents.

    def send_contents(self, pieces: Iterator[bytes], offset: int) -> None:
        """`pieces` raises OSError if the file is gone or changes, which the receiver is told.
        The caller flushes."""
        digest, write = hashlib.sha256(), self.writer.write
        while True:
            try:
                piece = next(pieces, b"")
            except OSError:
                write(_LENGTH.pack(_GONE))
                return
            if not piece:
                write(_LENGTH.pack(_WHOLE) + digest.digest())
                return
            digest.update(piece)
            if offset >= len(piece):
                offset -= len(piece)
                write(_LENGTH.pack(_STILL_THERE))
                if len(piece) == PIECE:
                    self.writer.flush()
            else:
                write(_LENGTH.pack(len(piece) - offset))
                write(piece[offset:])
                offset = 0

    def receive_contents(self, take: Callable[[bytes], object]) -> str | None:
        """Returns the sender's checksum, or None if it could not send the file."""
        while True:
            (length,) = _LENGTH.unpack(self._exactly(_LENGTH.size))
            if length == _WHOLE:
                return self._exactly(32).hex()
            if length == _GONE:
                return None
            if not 0 <= length <= PIECE:
                raise ConnectionError("it sent something unreadable")
            if length != _STILL_THERE:
                take(self._exactly(length))

    def _exactly(self, count: int) -> bytes:
        data = self.reader.read(count)
        if len(data) < count:
            raise ConnectionError("the connection was lost")
        return data


# Between nodes, both ends prove the job's secret.


def _proof(secret: str, role: str, nonce: str) -> str:
    text = f"files {role} {nonce!a}".encode()
    return hmac.new(os.fsencode(secret), text, "sha256").hexdigest()


def _greeting(stream: Stream) -> f.Greeting:
    message = stream.receive(_GREETING_LIMIT)
    if not isinstance(message, f.Greeting) or message.protocol != PROTOCOL:
        raise ConnectionError("it has another version of launch")
    return message


def _check(greeting: f.Greeting, expected: str) -> None:
    if not hmac.compare_digest(ascii(greeting.proof), ascii(expected)):
        raise ConnectionError("it does not have this job's secret")


def dial(peer: FilePeer, secret: str) -> Stream:
    sock = socket.create_connection((peer.address, peer.port), _TO_CONNECT)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream, nonce = Stream.on(sock), secrets.token_hex(16)
    try:
        theirs = _greeting(stream).nonce
        stream.send(f.Greeting(PROTOCOL, nonce, _proof(secret, "caller", theirs)))
        _check(_greeting(stream), _proof(secret, "listener", nonce))
    except OSError:
        stream.close()
        raise
    return stream


def admit(stream: Stream, secret: str) -> None:
    nonce = secrets.token_hex(16)
    stream.send(f.Greeting(PROTOCOL, nonce))
    greeting = _greeting(stream)
    _check(greeting, _proof(secret, "caller", nonce))
    stream.send(f.Greeting(PROTOCOL, "", _proof(secret, "listener", greeting.nonce)))


def reason(error: Exception) -> str:
    """For messages."""
    if isinstance(error, TimeoutError):
        return "it has stopped answering"
    return getattr(error, "strerror", None) or str(error)
