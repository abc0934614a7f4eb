import families
import pytest
from ranks import Ranks


@pytest.fixture(scope="session")
def ranks(daemon):
    """Four processes that plan with one daemon."""
    with Ranks(4, {"SHARDPLAN_SERVER": daemon.address}, preload=families.MODULES) as pool:
        yield pool


@pytest.fixture(scope="session")
def pair(daemon):
    """Two such processes, which is quicker where more would show nothing more."""
    with Ranks(2, {"SHARDPLAN_SERVER": daemon.address}, preload=families.MODULES) as pool:
        yield pool
