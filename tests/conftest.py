"""Fixtures that start the real programs. $SHARDPLAN_BUILD names the build folder."""

import os
import tempfile
from pathlib import Path

import pytest

from null_gpu import NullGpu, why_unavailable
from support.programs import BUILD_DIR, Cli, Daemon, messages


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """No test finds the user's daemon, cache or credentials, or leaves a private daemon behind."""
    with tempfile.TemporaryDirectory(prefix="sp") as home, pytest.MonkeyPatch.context() as patch:
        for name in ("SERVER", "TOKEN", "TLS_CA", "TLS_CERT", "TLS_KEY", "IDLE_SECONDS"):
            patch.delenv(f"SHARDPLAN_{name}", raising=False)
        patch.setenv("XDG_CACHE_HOME", home)
        patch.setenv("XDG_CONFIG_HOME", home)
        patch.setenv("PATH", str(BUILD_DIR), prepend=os.pathsep)
        yield
        if Path(home, "shardplan").exists():
            Cli()("daemon", "stop")


@pytest.fixture(scope="session")
def build_dir():
    return BUILD_DIR


@pytest.fixture(scope="session")
def models():
    return Path(__file__).parent / "data" / "models"


@pytest.fixture(scope="session")
def daemon():
    """One daemon for the whole session. A test that counts hits or entries needs its own."""
    with Daemon() as running:
        yield running


@pytest.fixture
def start_daemon():
    """`start_daemon("--cache-size", "1MiB")` gives a daemon of the test's own."""
    started = []

    def start(*options, **keywords):
        started.append(Daemon(*options, **keywords))
        return started[-1]

    yield start
    for each in reversed(started):
        each.close()


@pytest.fixture(scope="session")
def null_gpu(daemon):
    """`null_gpu.run(function, *args, card=Card(...))` calls it in a new process on the null GPU."""
    if reason := why_unavailable():
        pytest.skip(reason)
    with NullGpu({"SHARDPLAN_SERVER": daemon.address}) as gpu:
        yield gpu


@pytest.fixture(scope="session")
def cli(daemon):
    return daemon.cli


@pytest.fixture(scope="session")
def pb():
    """Every message class by its name: `pb.PlanRequest(mesh=[2, 4])`."""
    return messages()
