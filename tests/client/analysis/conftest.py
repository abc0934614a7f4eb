import pytest


@pytest.fixture(autouse=True)
def _use_the_daemon(daemon, monkeypatch):
    monkeypatch.setenv("SHARDPLAN_SERVER", daemon.address)
