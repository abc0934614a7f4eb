"""Writes cases with PyTorch's answers to stdout, for the tests' long runs. See docs/ops.md."""

import argparse
import collections
import contextlib
import json
import math
import os
import random
import resource
import sys
import warnings

import torch
from op_cases import ask_pytorch, make_case, read_cases, tensors_of
from op_variants import variant
from torch.utils._python_dispatch import TorchDispatchMode

MAX_RANK, MAX_ELEMENTS = 12, 50_000


class Recorder(TorchDispatchMode):
    """Notes each call, and the calls that a composite op is made of."""

    def __init__(self):
        super().__init__()
        self.lines = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with contextlib.suppress(TypeError):  # JSON has no complex numbers or generators
            self.lines[json.dumps(make_case(op, args, kwargs))] = None
        with self:
            result = op.decompose(*args, **kwargs)
        return op(*args, **kwargs) if result is NotImplemented else result


def opinfo_cases():
    from torch.testing._internal.common_methods_invocations import op_db

    recorder = Recorder()
    for info in op_db:
        dtypes = [d for d in (torch.float32, torch.int64) if info.supports_dtype(d, "cpu")]
        samples = []
        with contextlib.suppress(Exception):
            samples += list(info.sample_inputs("cpu", dtypes[0]))[:150]
            samples += [wrong.sample_input for wrong in info.error_inputs("cpu")]
        for sample in samples:
            # Without autograd, a dispatch mode sees composite ops before they are taken apart.
            with contextlib.suppress(Exception), torch.inference_mode(), recorder:
                info.op(sample.input, *sample.args, **sample.kwargs)
    return [json.loads(line) for line in recorder.lines]


def is_small(case):
    shapes = [meta["shape"] for meta in tensors_of(case)]
    return all(len(shape) < MAX_RANK and math.prod(shape) <= MAX_ELEMENTS for shape in shapes)


def print_answers(cases):
    """In a child process, since some kernels crash on bad arguments."""
    if os.fork() != 0:
        os.wait()
        return
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for case in cases:
        if answer := ask_pytorch(case):
            print(json.dumps({"op": case["op"], "args": case["args"]} | answer), flush=True)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", help="files of cases (default: OpInfo's samples)")
    parser.add_argument("--variants", type=int, default=0, help="for each op, in place of seeds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    seeds = [case for path in options.seeds for case in read_cases(path)] or opinfo_cases()
    by_op = collections.defaultdict(list)
    for case in filter(is_small, seeds):
        if not (options.variants and "error" in case):
            by_op[case["op"]].append(case)
    # The first meta kernel imports much; the children should not each do that.
    torch.ones(1, device="meta").add(1).softmax(0)
    rng = random.Random(options.seed)
    for cases in by_op.values():
        variants = [variant(rng.choice(cases), rng) for _ in range(options.variants)]
        chosen = variants or rng.sample(cases, min(len(cases), 200))
        print_answers({json.dumps(case): case for case in chosen}.values())


if __name__ == "__main__":
    sys.exit(main())
