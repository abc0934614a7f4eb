"""A rank's part in a job over live tensors. transfer.proto has the protocol.

The job's first rank submits it. Whatever goes wrong on one rank is reported as its result, so that
the daemon ends the job on all of them, with one cause.
"""

from __future__ import annotations

import abc
import contextlib
import os
import queue
import socket
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import grpc
import torch

from shardplan import daemon
from shardplan.errors import InputError, ShardplanError
from shardplan.transport.ucx.connections import Connection, keep_connection, take_connection
from shardplan.transport.ucx.engine import EngineError
from shardplan.transport.ucx.held import Held
from shardplan.transport.ucx.worker import register_worker
from shardplan.v1 import transfer_pb2

Progress = Callable[["Job"], object]

_BEAT_SECONDS = 0.1
# For the daemon's last word, and for ranks that are about to come and should hear of a cancel.
_GRACE_SECONDS = 5.0
_CANCELLED, _INVALID, _DEADLINE, _FAILED, _ABORTED = 1, 3, 4, 9, 10


class Part(abc.ABC):
    """What one rank does in one kind of job. All methods run on the job's thread."""

    held: Held
    # The job's live groups, and this rank's among them.
    groups: Sequence[str]
    group: str
    description: str
    # Jobs with the same key are likely to have the same ranks.
    connection_key: Hashable
    own_bytes = 0
    commits = False

    def describe(self, address: str) -> bytes:
        """On the job's first rank: the packed Job, as far as it has files and a list."""
        return b""

    @abc.abstractmethod
    def details(self) -> bytes: ...

    @abc.abstractmethod
    def run(
        self,
        connection: Connection,
        assignment: transfer_pb2.Assignment,
        peers: Sequence[transfer_pb2.Peer],
        address: str,
    ) -> None: ...

    def commit(self) -> None:
        raise NotImplementedError

    def close(self, assignment: transfer_pb2.Assignment | None, done: bool) -> None:  # noqa: B027
        """Last of all."""


class _EndedError(Exception):
    """The daemon has ended the job, or the call."""


class Job:
    """A transfer under way, on a thread of its own.

    `id` is that in `shardplan status`, and 0 until all ranks have come. `done_bytes` and
    `total_bytes` count all ranks.
    """

    def __init__(
        self, part: Part, timeout: float, server: str | None, is_awaited: bool = False
    ) -> None:
        self.id = self.done_bytes = self.total_bytes = 0
        self._description = part.description
        self._error: BaseException | None = None
        self._is_awaited, self._over = is_awaited, threading.Event()
        attendance = _Attendance(self, part, timeout, server)
        self._attendance: _Attendance | None = attendance
        modes = _modes_of_caller(part.held.device)
        # No daemon thread: the process ends only after its save.
        threading.Thread(
            target=self._attend, args=(attendance, modes), name="shardplan-job", daemon=False
        ).start()

    def done(self) -> bool:
        """Whether it has ended, well or not."""
        return self._over.is_set()

    def cancel(self) -> None:
        """Ends it on all ranks, unless it is too late. `wait` tells which."""
        if attendance := self._attendance:
            attendance.cancel()

    def wait(self, progress: Progress | None = None) -> None:
        """Raises the cause if the job failed. `progress(job)` is called several times a second, and
        once it is done. An exception meanwhile, such as Ctrl-C's, cancels the job."""
        self._is_awaited = True
        try:
            while not self._over.wait(_BEAT_SECONDS):
                if progress:
                    progress(self)
        except BaseException:
            self.cancel()
            self._over.wait()
            raise
        if self._error:
            raise self._error
        if progress:
            progress(self)

    def _attend(self, attendance: _Attendance, modes: Sequence[Any]) -> None:
        try:
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode())
                attendance.attend()
        except Exception as error:
            self._error = error
            if not self._is_awaited and not attendance.is_cancelled:
                warnings.warn(f"shardplan: {self._description} failed: {error}", stacklevel=1)
        finally:
            self._attendance = None
            self._over.set()


def _modes_of_caller(device: torch.device) -> list[Callable[[], Any]]:
    is_inferring = torch.is_inference_mode_enabled()
    modes: list[Callable[[], Any]] = [lambda: torch.inference_mode(is_inferring)]
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        modes += [lambda: torch.cuda.device(device), lambda: torch.cuda.stream(stream)]
    return modes


def check_timeout(timeout: float) -> None:
    if not timeout > 0:
        raise InputError(f"timeout must be more than 0 seconds, not {timeout}")


class _Attendance:
    """The rank's calls to the daemon, from its registration to the job's end."""

    def __init__(self, job: Job, part: Part, timeout: float, server: str | None) -> None:
        self._job, self._part, self._timeout, self._server = job, part, timeout, server
        # On the caller's thread, since loading UCX sets environment variables.
        self._connection = take_connection(part.connection_key, part.held.device, timeout)
        self._written_before = self._connection.engine.written_bytes
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # None only wakes the job's thread.
        self._inbox: queue.SimpleQueue[transfer_pb2.WorkerCommand | None] = queue.SimpleQueue()
        self._assignment: transfer_pb2.Assignment | None = None
        self._own_error: Exception | None = None
        self._verdict: grpc.RpcError | None = None
        self._has_ended = self._is_done = self.is_cancelled = False
        self._hung_up, self._ending = threading.Event(), threading.Lock()

    def cancel(self) -> None:
        with self._ending:  # once the job is done, its engine may be another's
            if not self._has_ended:
                self.is_cancelled = True
                self._connection.engine.cancel()
        self._inbox.put(None)

    def attend(self) -> None:
        try:
            self._address = daemon.find_address(self._server)
            with daemon.open_channel(self._address) as channel:
                if self._await_turn(channel):
                    self._take_part()
            if not self._is_done:
                raise self._cause()
        finally:
            self._outbox.put(None)
            self._part.close(self._assignment, self._is_done)
            if self._is_done and not self.is_cancelled:
                keep_connection(self._part.connection_key, self._connection)
            else:
                self._connection.engine.close()

    def _await_turn(self, channel: grpc.Channel) -> bool:
        part, contents = self._part, b""
        is_first = part.held.rank == 0 and part.group == part.groups[0]
        try:
            contents = part.describe(self._address) if is_first else b""
        except Exception as error:
            self._own_error = error
        deadline = time.monotonic() + self._timeout
        self._register(channel)
        try:
            self._next("worker_id", deadline=deadline)
            if is_first:
                self._submit(channel, contents, deadline)
            command = self._next("assignment", deadline=deadline)
        except _EndedError:
            return False
        except TimeoutError:
            self._own_error = self._own_error or ShardplanError(
                f"the ranks of {' and '.join(map(repr, part.groups))} did not all come to the "
                f"daemon at {self._address} within {self._timeout:g} s; `shardplan status` lists "
                "those that wait"
            )
            return False
        self._job.id, self._assignment = command.job, command.assignment
        return True

    def _register(self, channel: grpc.Channel) -> None:
        part = self._part
        place = transfer_pb2.Membership(
            rank=part.held.rank,
            size=part.held.size,
            partner=next((group for group in part.groups if group != part.group), ""),
            takes_job=True,
            connection=self._connection.name,
        )
        own = transfer_pb2.Peer(host=socket.gethostname(), pid=os.getpid(), details=part.details())
        self._say(
            registration=transfer_pb2.Registration(group=part.group, peer=own, membership=place)
        )
        call = register_worker(channel, self._messages())
        threading.Thread(target=self._listen, args=(call,), daemon=True).start()

    def _submit(self, channel: grpc.Channel, contents: bytes, deadline: float) -> None:
        """If the job is refused, an empty one takes the cause to the other ranks."""
        part = self._part
        heading = transfer_pb2.Job(
            description=part.description, live_groups=part.groups, commits=part.commits
        )
        submit = channel.unary_stream("/shardplan.v1.Transfers/RunLiveJob")
        statuses = submit(
            contents + heading.SerializeToString(),
            timeout=min(deadline - time.monotonic() + 2 * self._timeout + 4 * _GRACE_SECONDS, 1e9),
            metadata=daemon.call_metadata(),
        )
        try:
            next(statuses)
        except grpc.RpcError as error:
            self._own_error = self._own_error or daemon.translate_error(error, self._address)
            if not contents:
                raise _EndedError from None
            self._submit(channel, b"", deadline)
            return
        threading.Thread(target=_read_to_end, args=(statuses,), daemon=True).start()

    def _take_part(self) -> None:
        deadline = time.monotonic() + self._timeout
        try:
            if self._own_error:
                raise self._own_error
            self._work(deadline)
        except _EndedError:
            pass
        except Exception as error:
            if not self._has_ended:
                self._report(error)
            deadline = time.monotonic()
        with contextlib.suppress(_EndedError, TimeoutError):
            while True:
                self._receive(deadline + _GRACE_SECONDS)
        self._say(released=True)
        self._hung_up.wait(_GRACE_SECONDS)

    def _work(self, deadline: float) -> None:
        part, assignment = self._part, self._assignment
        assert assignment is not None
        if self._connection.name and not assignment.same_connection:
            stale, self._written_before = self._connection, 0
            self._connection = Connection(part.held.device, self._timeout)
            stale.engine.close()
        connection = self._connection
        own = b"" if connection.name else connection.engine.address
        self._say(ready=transfer_pb2.WorkerMessage.Ready(address=own, own_bytes=part.own_bytes))
        peers = self._next("peers", deadline=deadline).peers.members
        if not connection.name:
            connection.connect(assignment.rank, [peer.address for peer in peers])
        part.run(connection, assignment, peers, self._address)
        self._say(result=transfer_pb2.WorkerMessage.Result())
        self._next("commit", deadline=deadline)
        part.commit()
        self._say(result=transfer_pb2.WorkerMessage.Result())

    def _report(self, error: Exception) -> None:
        code, message = _FAILED, str(error)
        if self.is_cancelled:
            code, message = _CANCELLED, "it cancelled the job"
        elif isinstance(error, TimeoutError):
            code, message = _DEADLINE, f"the job did not end within {self._timeout:g} s"
        elif isinstance(error, EngineError | InputError):
            code = error.code if isinstance(error, EngineError) else _INVALID
        # Of these the daemon knows more, such as which rank has died or is silent.
        if code not in (_CANCELLED, _DEADLINE, _ABORTED):
            self._own_error = error
        text = message.encode(errors="replace").decode().replace("\0", " ")[:2000]
        self._say(result=transfer_pb2.WorkerMessage.Result(code=code, message=text))

    def _cause(self) -> Exception:
        if self._own_error:
            return self._own_error
        if self._verdict and self._verdict.code() == grpc.StatusCode.INVALID_ARGUMENT:
            return InputError(self._verdict.details())
        if self._verdict:
            return daemon.translate_error(self._verdict, self._address)
        if self.is_cancelled:
            return ShardplanError("the job was cancelled")
        return ShardplanError(f"the job failed, and the daemon at {self._address} does not answer")

    def _next(self, kind: str, deadline: float) -> transfer_pb2.WorkerCommand:
        while True:
            if self.is_cancelled and self._assignment:
                raise ShardplanError("the job was cancelled")
            if self.is_cancelled and len(self._part.groups) > 1:
                raise _EndedError
            if self.is_cancelled:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            try:
                command = self._receive(deadline)
            except TimeoutError:
                raise _EndedError if self.is_cancelled else TimeoutError from None
            if command and command.HasField(kind):
                return command

    def _receive(self, deadline: float) -> transfer_pb2.WorkerCommand | None:
        if self._has_ended and self._inbox.empty():
            raise _EndedError
        try:
            return self._inbox.get(timeout=min(max(deadline - time.monotonic(), 0), 1e6))
        except queue.Empty:
            raise TimeoutError from None

    def _say(self, **content: Any) -> None:
        message = transfer_pb2.WorkerMessage(job=self._job.id, **content)
        self._outbox.put(message.SerializeToString())

    def _messages(self) -> Iterator[bytes]:
        while True:
            try:
                if (message := self._outbox.get(timeout=_BEAT_SECONDS)) is None:
                    return
                yield message
            except queue.Empty:
                if self._job.id:
                    written = self._connection.engine.written_bytes
                    self._say(done_bytes=max(written - self._written_before, 0))

    def _listen(self, call: Any) -> None:
        try:
            for command in call:
                if command.HasField("status"):
                    self._job.total_bytes = command.status.total_bytes
                    self._job.done_bytes = command.status.done_bytes
                elif command.HasField("end"):
                    self._end(command.end.done)
                else:
                    self._inbox.put(command)
        except grpc.RpcError as error:
            if error.details() != "Channel closed!":
                self._verdict = error
        finally:
            if not self._has_ended:
                self._end(False)
            self._hung_up.set()

    def _end(self, done: bool) -> None:
        with self._ending:
            self._is_done, self._has_ended = done, True
        if not done:
            self._connection.engine.cancel()
        self._inbox.put(None)


def _read_to_end(statuses: Iterator[bytes]) -> None:
    """The daemon drops a call whose answers nobody reads."""
    with contextlib.suppress(grpc.RpcError):
        for _ in statuses:
            pass
