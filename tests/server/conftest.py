import functools

import pytest
from probing import PROGRAM


@pytest.fixture
def start_probe(start_daemon):
    return functools.partial(start_daemon, program=PROGRAM)


@pytest.fixture
def gate(tmp_path):
    """A probe's computation lasts until this file is removed."""
    path = tmp_path / "gate"
    path.touch()
    return path
