"""Estimates how long Calculon's search takes for 126 layers on 16,384 H100s.

    python tests/bench/calculon_peer.py FOLDER

FOLDER has github.com/calculon-ai/calculon. The whole search takes hours, so this counts its
configurations in a sample of its tasks, and times a sample of those.
"""

import contextlib
import json
import logging
import random
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

TASKS, TIMED = 150, 400
LLAMA_405B = {
    "hidden": 16384,
    "feedforward": 53248,
    "seq_size": 8192,
    "attn_heads": 128,
    "attn_size": 128,
    "num_blocks": 126,
}


def tasks_of(module, system):
    """What its command hands to its pool of processes."""
    pool = mock.MagicMock()
    with tempfile.NamedTemporaryFile("w", suffix=".json") as model:
        json.dump(LLAMA_405B, model)
        model.flush()
        flags = dict.fromkeys(("layers", "mbs_break", "no_tp_overlap", "no_dp_overlap"), False)
        job = {"num_procs": 16384, "max_batch_size": 2048, "datatype": "float16"}
        others = {"debug": True, "top_n": 1, "cpus": 1, "fused_activation": [True]}
        asked = SimpleNamespace(application=model.name, system=system, **flags, **job, **others)
        with mock.patch.object(module.mp, "Pool", lambda _: contextlib.nullcontext(pool)):
            module.OptimalExecution.run_command(logging.getLogger(), asked)
    return pool.starmap.call_args.args[1]


def main():
    folder, seeded = Path(sys.argv[1]), random.Random(0)
    sys.path.insert(0, str(folder))
    from calculon.llm import optimal_execution as module

    tasks = tasks_of(module, str(folder / "systems/h100_80g_nvl8.json"))
    sample, search = seeded.sample(tasks, TASKS), module.OptimalExecution.search
    count = sum(search(*task)[1] for task in sample)

    def seconds(share):
        """A configuration that it is to skip fails at its first step."""

        def logger(name):
            if seeded.random() >= share:
                raise module.Llm.Error
            return logging.Logger(name)

        quiet = SimpleNamespace(debug=lambda _: None)
        start = time.process_time()
        with mock.patch.object(
            module, "logging", SimpleNamespace(Logger=logger, getLogger=lambda: quiet)
        ):
            for task in sample:
                search(False, *task[1:])
        return time.process_time() - start

    each, total = (seconds(TIMED / count) - seconds(0)) / TIMED, count * len(tasks) / TASKS
    print(
        f"Calculon: {total:,.0f} configurations of {each * 1e3:.1f} ms: {total * each:,.0f} CPU s"
    )


if __name__ == "__main__":
    main()
