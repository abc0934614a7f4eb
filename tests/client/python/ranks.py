"""Real processes in one gloo group, kept alive across tests, since starting them costs seconds."""

import contextlib
import datetime
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing import connection, forkserver
from unittest import mock

# Imported once, in the process that the ranks are forked from.
PRELOADED = [
    *("pytest", "torch", "torch.distributed.tensor", "torch._dynamo", "torch.export._trace"),
    "shardplan.checking",
]
# After one rank has failed, the others may be waiting for it.
GRACE_SECONDS = 3


class RankError(AssertionError):
    pass


class Ranks:
    def __init__(self, count, environment=None, preload=()):
        self.count = count
        self._environment = {"OMP_NUM_THREADS": "1", **(environment or {})}
        self._preload = [*PRELOADED, *preload]
        self._processes, self._pipes = [], []
        self._folder = None

    def run(self, function, *args, timeout=300, **kwargs):
        """Calls a module-level function on every rank, and returns the results by rank."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))
        outcomes = self._collect(time.monotonic() + timeout)
        failures = [f"rank {rank}: {text}" for rank, (ok, text) in outcomes.items() if not ok]
        if failures or len(outcomes) < self.count:
            self.close()
            raise RankError(failures[0] if failures else f"no answer within {timeout} s")
        return [outcomes[rank][1] for rank in range(self.count)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []
        if self._folder:
            self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(self._preload)
        # Before Python 3.13 the server preloads without its parent's sys.path.
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            forkserver.ensure_running()
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            arguments = (rank, self.count, self._folder.name, self._environment, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _collect(self, deadline):
        outcomes, waiting = {}, list(self._pipes)
        while waiting and (ready := connection.wait(waiting, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    outcome = pipe.recv()
                except (EOFError, ConnectionError):
                    outcome = False, "the process died"
                outcomes[self._pipes.index(pipe)] = outcome
                if not outcome[0]:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return outcomes


@functools.cache
def device_mesh(shape):
    """On a rank: the mesh of this shape over all ranks."""
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape)


def on_pair(body):
    """Makes a function of a mesh into a test that runs on two ranks. Its other parameters are
    pytest's."""

    def test(pair, **parameters):
        pair.run(_run_on_pair, body.__module__, body.__name__, parameters, timeout=120)

    _, *others = inspect.signature(body).parameters.values()
    first = inspect.Parameter("pair", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__, test.body = inspect.Signature([first, *others]), body
    return test


def _run_on_pair(module, name, parameters):
    import torch

    torch.manual_seed(0)
    getattr(importlib.import_module(module), name).body(device_mesh((2,)), **parameters)


def _serve(rank, count, folder, environment, pipe):
    import torch
    import torch.distributed as dist

    # A full collection would walk, and so copy, all that was preloaded.
    gc.freeze()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        f"file://{folder}/store",
        datetime.timedelta(seconds=300),
        world_size=count,
        rank=rank,
    )
    with contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = pipe.recv()
            try:
                pipe.send((True, function(*args, **kwargs)))
            # pytest's own failures are no Exception.
            except BaseException:
                pipe.send((False, traceback.format_exc()))
