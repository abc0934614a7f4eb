import families
import pytest
from ranks import Ranks


def _preloaded(session):
    """A test module's PRELOAD names what each rank would otherwise import for itself."""
    wanted = (name for item in session.items for name in getattr(item.module, "PRELOAD", ()))
    return [*families.MODULES, *dict.fromkeys(wanted)]


@pytest.fixture(scope="session")
def ranks(daemon, request):
    """Four processes that plan with one daemon."""
    with Ranks(
        4, {"SHARDPLAN_SERVER": daemon.address}, preload=_preloaded(request.session)
    ) as pool:
        yield pool


@pytest.fixture(scope="session")
def pair(daemon, request):
    """Two such processes, which is quicker where more would show nothing more."""
    with Ranks(
        2, {"SHARDPLAN_SERVER": daemon.address}, preload=_preloaded(request.session)
    ) as pool:
        yield pool
