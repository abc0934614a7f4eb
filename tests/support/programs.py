"""The daemon and the CLI as tests run them."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import grpc

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("SHARDPLAN_BUILD", ROOT / "build")).resolve()
PATIENCE_SECONDS = 60
CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
)


def wait_until(condition, what="the condition"):
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < give_up, f"waited in vain for {what}"
        time.sleep(0.01)
    return result


@functools.cache
def _schemas():
    import shardplan.v1

    prefix = f"{shardplan.v1.__name__}."
    return [m for name, m in sys.modules.items() if name.startswith(prefix) and "_pb2" in name]


@functools.cache
def messages():
    classes = {name: value for schema in _schemas() for name, value in vars(schema).items()}
    return SimpleNamespace(**{name: c for name, c in classes.items() if isinstance(c, type)})


def methods():
    """Every method's descriptor, by a name such as "Planner/MakePlan"."""
    services = [
        each for schema in _schemas() for each in schema.DESCRIPTOR.services_by_name.values()
    ]
    return {f"{each.name}/{method.name}": method for each in services for method in each.methods}


class Cli:
    """Runs `shardplan`, against `address` or else against a private daemon."""

    def __init__(self, address=None, **environment):
        self.environment = {name: str(value) for name, value in environment.items()}
        if address:
            self.environment["SHARDPLAN_SERVER"] = address

    def __call__(self, *arguments, status=0, env=None, **keywords):
        """The completed process. Its exit status must be `status`, unless that is None."""
        done = subprocess.run(
            [BUILD_DIR / "shardplan", *map(str, arguments)],
            env={**os.environ, **self.environment, **(env or {})},
            **{"capture_output": True, "text": True, "timeout": 300, **keywords},
        )
        assert status in (None, done.returncode), f"exit {done.returncode}: {done.stderr}"
        return done

    def json(self, *arguments, **keywords):
        return json.loads(self(*arguments, "--json", **keywords).stdout)

    def error(self, *arguments, status=1, **keywords):
        """What a refused command writes to stderr."""
        return self(*arguments, status=status, **keywords).stderr


class Daemon:
    """A running shardpland. Unless the test kills it, it must exit cleanly in the end."""

    def __init__(self, *options, listen=None, db=None, program="shardpland", **keywords):
        # pytest's own folders are too long for a socket's path.
        self._folder = tempfile.TemporaryDirectory(prefix="sp")
        self.folder = Path(self._folder.name)
        self.db = Path(db or self.folder / "cache.db")
        self._listen = listen or f"unix:{self.folder}/d.sock"
        self._command = [BUILD_DIR / program, "--listen", self._listen, "--db", self.db, *options]
        self._keywords = keywords
        self._channel = None
        self.start()

    def start(self):
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                list(map(str, self._command)), stderr=log, **self._keywords
            )
        wait_until(lambda: " is ready" in self.log or self.process.poll() is not None, "a start")
        assert self.process.poll() is None, self.log
        self.address = re.search(r"listening on (\S+)", self.log)[1]
        self.cli = Cli(self.address)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def channel(self):
        self._channel = self._channel or grpc.insecure_channel(self.address, CHANNEL_OPTIONS)
        return self._channel

    def method(self, name, channel=None):
        """grpcio's callable for "Planner/MakePlan"."""
        method = methods()[name]
        kinds = [
            "stream" if s else "unary" for s in (method.client_streaming, method.server_streaming)
        ]
        return getattr(channel or self.channel, "_".join(kinds))(
            f"/shardplan.v1.{name}",
            request_serializer=lambda request: request.SerializeToString(),
            response_deserializer=getattr(messages(), method.output_type.name).FromString,
        )

    def call(self, name, request, **keywords):
        """The response, or an iterator for a stream. A refusal raises grpc.RpcError."""
        return self.method(name)(request, **{"timeout": 300, **keywords})

    def status(self):
        return self.call("Admin/GetStatus", messages().StatusRequest())

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            status = self.process.wait(PATIENCE_SECONDS)
        finally:
            self.process.kill()
            if self._channel:
                self._channel.close()
            self._channel = None
        assert status in (0, -signal.SIGKILL), f"exit {status}: {self.log[-4000:]}"

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        with self._folder:
            self.stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
