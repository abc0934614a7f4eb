"""How much of a large sample a run takes."""

import os

# SHARDPLAN_THOROUGH=1 takes all of it.
THOROUGH = "SHARDPLAN_THOROUGH" in os.environ
