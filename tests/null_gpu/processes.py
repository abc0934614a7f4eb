"""Runs functions on the null GPU, each in a new process. Those are forked from one that has the
library preloaded and has imported torch, since that takes seconds."""

import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

from null_gpu import library
from null_gpu.card import Card, insert

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # Only cuDNN's older interface has a stand-in.
    "TORCH_CUDNN_V8_API_DISABLED": "1",
    # Nor has NVML, which shared segments would ask.
    "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
}
PRELOADED = ("torch.distributed.tensor", "torch._dynamo", "torch.export._trace")


class NullGpuError(AssertionError):
    pass


class NullGpu:
    def __init__(self, environment=None, preload=()):
        """`preload` names modules to import once for all functions."""
        if reason := library.why_unavailable():
            raise NullGpuError(reason)
        self._environment = {**ENVIRONMENT, **(environment or {})}
        self._preload = [*PRELOADED, *preload]
        self._server = None

    def run(self, function, *args, card=Card(), timeout=300, **kwargs):  # noqa: B008
        """Calls a module-level function, and returns its result."""
        if self._server is None:
            self._start()
        module = function.__module__
        if module == "__main__":
            module = Path(sys.modules[module].__file__).stem
        self._pipe.send((sys.path, module, function.__name__, card, pickle.dumps((args, kwargs))))
        if not self._pipe.poll(timeout):
            self.close()
            raise NullGpuError(f"no answer within {timeout} s")
        succeeded, outcome = self._pipe.recv()
        if not succeeded:
            raise NullGpuError(outcome)
        return outcome

    def close(self):
        if self._server is not None:
            os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()
            self._pipe.close()
            self._server = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start(self):
        self._pipe, theirs = Pipe()
        paths = {"LD_PRELOAD": str(library.build()), "PYTHONPATH": os.pathsep.join(sys.path)}
        program = f"import {__name__} as p; p.serve({theirs.fileno()}, {self._preload})"
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-c", program],
                env={**os.environ, **self._environment, **paths},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


def _import(name):
    """A module may ask whether there is a GPU. Had CUDA answered, it would not run in a fork."""
    with mock.patch("torch._C._cuda_getDeviceCount", lambda: 1):
        return importlib.import_module(name)


def _call(function, card, arguments):
    import torch

    insert(card)
    torch.backends.cuda.enable_cudnn_sdp(False)
    args, kwargs = pickle.loads(arguments)
    return function(*args, **kwargs)


def _in_fork(*call):
    ours, theirs = Pipe()
    gc.freeze()
    if (child := os.fork()) == 0:
        try:
            theirs.send((True, _call(*call)))
        # pytest's own failures are no Exception.
        except BaseException:
            theirs.send((False, traceback.format_exc()))
        finally:
            sys.stdout.flush()
            os._exit(0)  # NCCL's shutdown would wait for the other ranks
    theirs.close()
    try:
        outcome = ours.recv_bytes()
    except EOFError:
        outcome = None
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return outcome or pickle.dumps((False, f"the process died with status {status}"))


def serve(descriptor, preload):
    del os.environ["LD_PRELOAD"]  # a private daemon or a compiler is to start without it
    pipe = Connection(descriptor)
    for name in preload:
        _import(name)
    while True:
        try:
            sys.path[:], module, name, card, arguments = pipe.recv()
        except EOFError:
            return
        try:
            function = getattr(_import(module), name)
        except Exception:
            pipe.send((False, traceback.format_exc()))
        else:
            pipe.send_bytes(_in_fork(function, card, arguments))
