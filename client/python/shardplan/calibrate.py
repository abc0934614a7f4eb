"""Measures this machine into a cluster profile: `shardplan calibrate`, or, for several hosts,
`torchrun ... -m shardplan.calibrate`.

All ranks work at once, through the runtime's own instructions and transport. So the figures are
those that a step gets, with its contention and its overheads.
"""

import argparse
import json
import math
import os
import socket
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardplan.cards import describe_cards
from shardplan.errors import ShardplanError
from shardplan.gpu_check.models import Decoder
from shardplan.layout import Layout
from shardplan.planning import plan
from shardplan.runtime.call import Rank
from shardplan.runtime.route import Route
from shardplan.runtime.strategy import bind_strategy
from shardplan.transport import Transport, open_transport
from shardplan.transport.groups import gather_objects, local_device
from shardplan.transport.move import Move
from shardplan.v1 import plan_pb2, planner_pb2

_SAMPLES = 7
_SAMPLE_SECONDS = 0.04
_CHAIN_LENGTH = 32
_QUEUED_CALLS = 4
_HEAD_WIDTH = 128  # that attention_efficiency is stated for
# A matmul's side, and the bytes of a stream or a message: enough to hide the start-up time.
_LARGE = {"cpu": (512, 8 << 20), "cuda": (4096, 256 << 20)}
_Clock = Callable[[Callable[[], Any], int], float]


def measure(mesh: DeviceMesh, transport: str = "torch") -> dict[str, Any]:
    """The profile, for a mesh of hosts x devices. All its ranks call this together."""
    hosts, per_host = mesh.shape
    mover = open_transport(transport, mesh)
    machine = _Machine(mover)
    profile: dict[str, Any] = {
        "profile": _nearest_profile(mesh),
        "devices_per_host": per_host,
        "memory_bytes": min(gather_objects(mesh, _memory_bytes(machine.device, per_host))),
        "memory_bytes_per_second": machine.memory_rate(),
        "float16_flops": machine.flops(torch.bfloat16),
        "float32_flops": machine.flops(torch.float32),
        "float64_flops": machine.flops(torch.float64),
        "flops_efficiency": 1,
        "bandwidth_efficiency": 1,
        "launch_seconds": machine.launch_seconds(),
    }
    profile["attention_efficiency"] = machine.attention_efficiency(profile)
    if machine.is_gpu:
        profile["host_op_seconds"] = machine.host_op_seconds()
        profile["offload_bytes_per_second"] = machine.offload_rate()
        # Offloaded tensors are pinned, and the rest of the job needs the host's memory too.
        host_bytes = _memory_bytes(torch.device("cpu"), per_host) // 2
        profile["host_memory_bytes"] = min(gather_objects(mesh, host_bytes))
    links = {"within_host": 1, "between_hosts": 0}
    links = {name: axis for name, axis in links.items() if mesh.shape[axis] > 1}
    if links:
        start_up = {name: machine.start_up_seconds(axis) for name, axis in links.items()}
        # One group size cannot tell a collective's own time from that of its hops.
        profile["collective_seconds"] = own = min(start_up.values()) / 2
        for name, axis in links.items():
            members = mesh.shape[axis]
            hops = members - 1 if machine.is_gpu else math.ceil(math.log2(members))
            profile[name] = {
                "bytes_per_second": machine.link_rate(axis, start_up[name]),
                "latency_seconds": (start_up[name] - own) / hops,
            }
        if machine.is_gpu and per_host > 1:
            rate = profile["within_host"]["bytes_per_second"]
            profile["switch_reduction"] = min(machine.all_reduce_rate(1) / rate, 1.0)
        slowest = 0 if hosts > 1 else 1
        profile["overlap"] = machine.overlap(slowest)
        if machine.is_gpu:
            profile["host_collective_seconds"] = machine.host_collective_seconds(slowest)
    return profile


def _nearest_profile(mesh: DeviceMesh) -> str:
    request = planner_pb2.PlanRequest()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an unknown card's, whose advice is to calibrate
        describe_cards(request, mesh)
    return request.cluster.profile


def _memory_bytes(device: torch.device, per_host: int) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // per_host


class _Machine:
    def __init__(self, transport: Transport) -> None:
        self.device = local_device(transport.mesh)
        self.is_gpu = self.device.type == "cuda"
        self._transport = transport
        self._side, self._large_bytes = _LARGE[self.device.type]

    def flops(self, dtype: torch.dtype) -> float:
        # Where a dtype is emulated, a large product takes many seconds.
        side = self._side // 4
        while True:
            seconds = self._seconds(self._product(side, dtype))
            if side >= self._side or 8 * seconds > _SAMPLE_SECONDS:
                return 2 * side**3 / seconds
            side *= 2

    def memory_rate(self) -> float:
        first, second = torch.ones(2, self._large_bytes // 4, device=self.device)
        return 3 * self._large_bytes / self._seconds(lambda: first + second)

    def offload_rate(self) -> float:
        """The mean of both ways, while all ranks copy."""
        here = torch.ones(self._large_bytes // 4, device=self.device)
        there = torch.empty_like(here, device="cpu", pin_memory=True)

        def there_and_back() -> None:
            there.copy_(here, non_blocking=True)
            here.copy_(there, non_blocking=True)

        return 2 * self._large_bytes / self._seconds(there_and_back)

    def attention_efficiency(self, rates: dict[str, Any]) -> float:
        """Of the kernel that PyTorch chooses, forward and backward."""
        dtype = torch.bfloat16 if self.is_gpu else torch.float32
        shape = (1, self._side // 256, self._side, _HEAD_WIDTH)
        query, key, value, gradient = (
            torch.randn(shape, dtype=dtype, device=self.device, requires_grad=True)
            for _ in range(4)
        )

        def attend() -> None:
            mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value)
            torch.autograd.grad(mixed, (query, key, value), gradient)

        # Two products forward, and five in backward.
        flops = 7 * 2 * math.prod(shape) * self._side
        matmul_rate: float = rates["float16_flops" if self.is_gpu else "float32_flops"]
        return flops / self._seconds(attend) / matmul_rate

    def host_op_seconds(self) -> float:
        """A model too small to keep a GPU busy takes its ops' number times this."""
        with torch.device(self.device):
            model = Decoder(2 * _HEAD_WIDTH, layers=8, length=8, vocabulary=8).bfloat16()
            batch = model.batch(1)
        planned = plan(model, batch, mesh=1, recompute="never").message

        def step() -> None:
            model(*batch).backward()
            model.zero_grad()

        return self._seconds(step) / (planned.step_seconds / planned.cluster.host_op_seconds)

    def host_collective_seconds(self, axis: int) -> float:
        """A gather and a reduce-scatter each count as two."""
        return self._seconds(self._gather_and_reduce(axis, 1), self._issuing) / 4

    def launch_seconds(self) -> float:
        """The mean of an op's forward and backward, on tensors too small to take any time."""
        strategy = plan_pb2.Strategy(op="aten.mul.Tensor")
        for index, name in enumerate(("self", "other")):
            strategy.arguments.add(name=name).item.operand = index
        rank = Rank(self._transport.position, self._transport.all_reduce, self.device)
        multiply = bind_strategy(strategy, [(), ()], [()], rank)
        ones = torch.ones(4, device=self.device, requires_grad=True)

        def chain() -> None:
            value = ones
            for _ in range(_CHAIN_LENGTH):
                (value,) = multiply([value, ones])
            value.backward(ones)

        return self._seconds_on_device(chain) / (2 * _CHAIN_LENGTH)

    def start_up_seconds(self, axis: int) -> float:
        return self._seconds_on_device(self._gather_and_reduce(axis, 1)) / 2

    def link_rate(self, axis: int, start_up: float) -> float:
        members = self._transport.mesh.shape[axis]
        elements = self._large_bytes // 4 // members
        seconds = self._seconds(self._gather_and_reduce(axis, elements)) / 2
        return 4 * elements * (members - 1) / max(seconds - start_up, seconds / 2)

    def all_reduce_rate(self, axis: int) -> float:
        terms = self._shard(self._large_bytes // 4)
        seconds = self._seconds(lambda: self._transport.all_reduce(terms, (axis,), "sum"))
        return self._large_bytes / seconds

    def overlap(self, axis: int) -> float:
        """The share of a gather's time that products of at least that time hide."""
        elements = self._large_bytes // 4 // self._transport.mesh.shape[axis]
        gather, shard = self._route(axis, elements).forward, self._shard(elements)
        product = self._product(self._side, torch.float32)
        traffic = self._seconds(lambda: self._transport.start(gather, [shard])())
        count = math.ceil(traffic / self._seconds(product))

        def compute() -> None:
            for _ in range(count):
                product()

        def both() -> None:
            wait = self._transport.start(gather, [shard])
            compute()
            wait()

        hidden = self._seconds(compute) + traffic - self._seconds(both)
        return min(max(hidden / traffic, 0.0), 1.0)

    def _product(self, side: int, dtype: torch.dtype) -> Callable[[], Any]:
        matrix = torch.randn(side, side, dtype=dtype, device=self.device)
        return lambda: torch.nn.functional.linear(matrix, matrix)

    def _shard(self, elements: int) -> torch.Tensor:
        return torch.ones(elements, device=self.device)

    def _route(self, axis: int, elements: int) -> Route:
        shape = (elements * self._transport.mesh.shape[axis],)
        split, whole, partial = map(Layout.parse, (f"S{axis}", "R", f"R+P{axis}"))
        return Route(
            (Move(plan_pb2.Step.GATHER, (axis,), shape, split, whole),),
            (Move(plan_pb2.Step.REDUCE_SCATTER, (axis,), shape, partial, split),),
        )

    def _gather_and_reduce(self, axis: int, elements: int) -> Callable[[], Any]:
        route, shard = self._route(axis, elements), self._shard(elements)
        run = self._transport.run
        return lambda: run(route.backward, run(route.forward, shard))

    def _seconds(self, work: Callable[[], Any], clock: _Clock | None = None) -> float:
        """The median time of one call, on the slowest rank."""

        def sample(repeats: int) -> float:
            self._slowest(0.0)
            return self._slowest((clock or self._finishing)(work, repeats)) / repeats

        sample(1)
        repeats = math.ceil(_SAMPLE_SECONDS / sample(1))
        return statistics.median(sample(repeats) for _ in range(_SAMPLES))

    def _issuing(self, work: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return time.perf_counter() - start

    def _finishing(self, work: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        self._issuing(work, repeats)
        if self.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _seconds_on_device(self, work: Callable[[], Any]) -> float:
        """Of work that a GPU does faster than its host issues it. It is queued behind products."""
        if not self.is_gpu:
            return self._seconds(work)
        product = self._product(self._side, torch.float32)
        products = math.ceil(2 * _QUEUED_CALLS * self._seconds(work) / self._seconds(product))
        samples = []
        for _ in range(_SAMPLES):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._issuing(product, products)
            work()  # a collective waits here for the slowest rank
            start.record()
            self._issuing(work, _QUEUED_CALLS)
            end.record()
            end.synchronize()
            samples.append(self._slowest(start.elapsed_time(end) / 1e3) / _QUEUED_CALLS)
        return statistics.median(samples)

    def _slowest(self, seconds: float) -> float:
        value = torch.tensor([seconds], dtype=torch.float64, device=self.device)
        return float(self._transport.all_reduce(value, (0, 1), "max"))


def _host_mesh(device_type: str) -> DeviceMesh:
    names: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names, socket.gethostname())
    per_host = names.count(names[0])
    if names != [name for name in dict.fromkeys(names) for _ in range(per_host)]:
        raise ShardplanError("every host must have the same number of ranks, numbered in a row")
    return init_device_mesh(device_type, (len(names) // per_host, per_host))


def _run_rank(local_rank: int, options: argparse.Namespace, rendezvous: str | None) -> None:
    if options.device == "cuda":
        torch.cuda.set_device(local_rank)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as under torchrun
    backend = "nccl" if options.device == "cuda" else "gloo"
    if rendezvous is None:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, rendezvous, world_size=options.devices, rank=local_rank)
    try:
        profile = measure(_host_mesh(options.device), options.transport)
        if dist.get_rank() == 0:
            _write(profile, options.output)
    except (ShardplanError, OSError) as error:
        sys.exit(f"shardplan: {error}")
    finally:
        dist.destroy_process_group()


def _write(profile: dict[str, Any], path: str | None) -> None:
    rounded = json.loads(json.dumps(profile), parse_float=lambda text: float(f"{float(text):.3g}"))
    text = json.dumps(rounded, indent=2) + "\n"
    print(text, end="", flush=True)
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="shardplan calibrate")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if gpus else "cpu")
    parser.add_argument("--devices", type=int, help="processes to start; not under torchrun")
    parser.add_argument("--transport", choices=("torch", "ucx"), default="torch")
    parser.add_argument("-o", "--output", help="also write the profile to this file")
    options = parser.parse_args(arguments)
    if options.devices is None:
        options.devices = max(gpus, 1) if options.device == "cuda" else 2
    if options.devices < 1:
        parser.error("--devices must be at least 1")
    if options.device == "cuda" and options.devices > gpus:
        sys.exit(f"shardplan: cannot measure {options.devices} GPUs; PyTorch sees {gpus}")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _run_rank(int(os.environ["LOCAL_RANK"]), options, None)
        return
    # Nothing has started a thread or CUDA yet, so on CPU a fork saves importing torch again.
    method = "spawn" if options.device == "cuda" else "fork"
    with tempfile.TemporaryDirectory() as folder:
        shared = (options, f"file://{folder}/store")
        try:
            torch.multiprocessing.start_processes(
                _run_rank, shared, options.devices, start_method=method
            )
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(f"shardplan: calibration failed: {error}")


if __name__ == "__main__":
    main()
