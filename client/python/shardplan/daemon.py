"""Finds the daemon as the CLI does, and calls it."""

import os
import random
import subprocess
import time
from pathlib import Path
from typing import Any, TypeVar

import grpc

from shardplan.errors import DaemonUnavailableError, ShardplanError
from shardplan.installation import find_program, program_environment

Response = TypeVar("Response")

_BUSY_SECONDS = 120.0
_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # A channel that failed must not hand its reconnection delay to the next one.
    ("grpc.use_local_subchannel_pool", 1),
)
_HOW_TO_GET_A_DAEMON = (
    "no daemon: SHARDPLAN_SERVER is not set and the `shardplan` program is not on PATH. Either set "
    "SHARDPLAN_SERVER to a running shardpland (HOST:PORT or unix:PATH), or install the programs: "
    "shardplan's wheel or Debian package, or `./dev build` in a checkout of shardplan"
)


def given_address(server: str | None = None) -> str:
    return (server or os.environ.get("SHARDPLAN_SERVER", "")).strip()


def find_address(server: str | None = None) -> str:
    """`server`, else $SHARDPLAN_SERVER, else the user's private daemon, started if need be."""
    if address := given_address(server):
        return address
    program = find_program("shardplan")
    if program is None:
        raise DaemonUnavailableError(_HOW_TO_GET_A_DAEMON)
    started = subprocess.run(
        [program, "daemon", "start"],
        capture_output=True,
        text=True,
        env=program_environment(),
        check=False,
    )
    if started.returncode != 0:
        raise DaemonUnavailableError(f"cannot start a private daemon: {started.stderr.strip()}")
    return started.stdout.strip()


def open_channel(address: str) -> grpc.Channel:
    def read(variable: str) -> bytes | None:
        path = os.environ.get(variable)
        try:
            return Path(path).read_bytes() if path else None
        except OSError as error:
            raise ShardplanError(f"{variable}: cannot read {path}: {error.strerror}") from None

    # gRPC would remark on every fork of a data loader while a worker's call is open.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    authority = read("SHARDPLAN_TLS_CA")
    if authority is None or address.startswith("unix:"):
        return grpc.insecure_channel(address, _CHANNEL_OPTIONS)
    credentials = grpc.ssl_channel_credentials(
        authority, read("SHARDPLAN_TLS_KEY"), read("SHARDPLAN_TLS_CERT")
    )
    return grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)


def call_metadata() -> list[tuple[str, str]]:
    token = os.environ.get("SHARDPLAN_TOKEN", "").strip()
    return [("authorization", f"Bearer {token}")] if token else []


def call(
    method: str, request: Any, response_type: type[Response], server: str | None = None
) -> Response:
    """Calls `method` ("Planner/MakePlan"). A busy daemon is asked again, with backoff.

    The channel is closed afterwards, since one does not survive a data loader's fork.
    """
    address = find_address(server)
    give_up_at = time.monotonic() + _BUSY_SECONDS
    delay = 0.05
    with open_channel(address) as channel:
        invoke = channel.unary_unary(f"/shardplan.v1.{method}")
        payload = request.SerializeToString()
        while True:
            try:
                answer = invoke(payload, metadata=call_metadata())
                return response_type.FromString(answer)  # type: ignore[attr-defined,no-any-return]
            except grpc.RpcError as error:
                if not _is_busy(error) or time.monotonic() > give_up_at:
                    raise translate_error(error, address) from None
            # Not the global generator: launchers seed it alike on every rank.
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1.5))
            delay = min(2 * delay, 5.0)


def _is_busy(error: grpc.RpcError) -> bool:
    # gRPC itself gives the same status to a message that is too large.
    exhausted = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return exhausted and "larger than max" not in error.details()


def translate_error(error: grpc.RpcError, address: str) -> ShardplanError:
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        return DaemonUnavailableError(
            f"cannot reach the daemon at {address} ({error.details()}). Start one with "
            f"`shardpland --listen {address} --db FILE`, or unset SHARDPLAN_SERVER to use a "
            "private one"
        )
    return ShardplanError(error.details())
