import os

import pytest
from op_cases import ROOT, read_cases


@pytest.fixture(scope="session")
def stored_cases():
    """Calls with PyTorch's answers. $SHARDPLAN_OP_CASES names another file of them."""
    return read_cases(os.environ.get("SHARDPLAN_OP_CASES", ROOT / "tests/data/meta/cases.jsonl.gz"))
