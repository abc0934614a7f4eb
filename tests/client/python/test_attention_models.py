"""transformers' models run the kernel that they run eagerly, or a better one."""

import gc
from unittest import mock

import oracle
import pytest
import torch
import transformers
from ranks import on_pair
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import shardplan
from null_gpu import counting, join
from shardplan import daemon as rpc
from shardplan.graph import graph_message
from shardplan.runtime.attention import attention
from shardplan.v1 import planner_pb2
from support.samples import THOROUGH


class Kernels(TorchDispatchMode):
    """Forward's attention kernels with the heads of their keys, and the ops that make a matrix
    with a quarter of `length` or more on each side."""

    def __init__(self, length):
        super().__init__()
        self.length, self.calls, self.squares = length, set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "attention" in op._opname and "backward" not in op._opname:
            heads = args[1].shape[1 if op._opname.startswith("_scaled") else -2]
            self.calls.add((op._opname.removeprefix("_scaled_dot_product"), heads))
        is_plain = type(result) is torch.Tensor and result.dim() > 1 and result.stride(-2)
        if is_plain and min(result.shape[-2:]) >= self.length // 4:
            self.squares.add(op._opname)
        return result


def decoder(kind, width, window):
    sizes = {"hidden_size": 8 * width, "intermediate_size": width, "vocab_size": 16}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 2}
    more = {"sliding_window": window} if kind == "mistral" else {}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **more)
    return transformers.AutoModelForCausalLM.from_config(config)


def batch_of(given, rows, length, device):
    places = torch.arange(length).expand(rows, -1)
    extra = {
        "nothing": {},
        "ones": {"attention_mask": torch.ones_like(places)},
        "padding": {"attention_mask": ((places > 2) & (places < length - 5)).long()},
        "positions": {"position_ids": places + 0},
        "packing": {"position_ids": places % (length // 3 + 1)},
    }[given]
    tensors = {"input_ids": places % 16, **extra}
    return {name: t.to(device) for name, t in tensors.items()} | {"use_cache": False}


@pytest.mark.parametrize("kind", ["llama", "mistral"] if THOROUGH else ["mistral"])
@pytest.mark.parametrize(
    "givens", [("positions", "packing"), ("ones", "padding")][: 1 + THOROUGH], ids=str
)
@on_pair
def test_padded_windowed_and_packed_batches_give_eagers_gradients(mesh, kind, givens):
    """Over a split sequence, and recomputed. transformers keeps its norms in float32."""
    model, plain = oracle.twins(lambda: decoder(kind, 4, window=7))
    batches = [batch_of(given, 2, 24, "cpu") for given in givens]
    options = {"pins": {"scaled_dot_product_attention*": "RRS0R"}, "recompute": "always"}
    sharded = shardplan.parallelize(model, (), mesh, kwargs=batches[0], **options)
    for batch in batches:
        with Kernels(24) as kernels:
            oracle.step(sharded, **batch)
        assert kernels.calls == {("_flash_attention_for_cpu", 2)}
        oracle.assert_same_step(sharded, plain, **batch, tolerance=1e-5)


def step_on_gpu(kind, dtype, length, given, **options):
    with torch.device("meta"):
        model = decoder(kind, 64, window=length // 4).to(dtype)
    batch = batch_of(given, 2, length, "cuda")
    options = options or {"baseline": "ddp"}
    sharded = shardplan.parallelize(model, (), join(2), kwargs=batch, optimizer="sgd", **options)

    def step():
        sharded.zero_grad()
        sharded(**batch).logits.to_local().sum().backward()

    with Kernels(length) as kernels:
        step()
    with counting() as work:
        step()
    return kernels.calls, kernels.squares, work.syncs


SEQUENCE = {"pins": {"scaled_dot_product_attention*": "RRS0R"}}
HALF = torch.bfloat16


@pytest.mark.parametrize(
    ("kind", "dtype", "given", "options", "kernel", "waits"),
    [
        ("llama", HALF, "nothing", {}, ("_flash_attention", 2), 0),
        ("llama", torch.float32, "nothing", {}, ("_efficient_attention", 8), 0),
        ("llama", HALF, "padding", {}, ("_efficient_attention_forward", 8), 1),
        ("mistral", HALF, "nothing", {}, ("_flash_attention_forward", 2), 0),
        ("mistral", torch.float32, "padding", {}, ("_efficient_attention_forward", 8), 0),
        ("llama", HALF, "nothing", SEQUENCE, ("_flash_attention", 2), 0),
    ][: None if THOROUGH else 1],
)
def test_a_long_sequence_runs_a_fused_kernel_without_a_dense_mask(
    null_gpu, kind, dtype, given, options, kernel, waits
):
    length = 32768
    calls, squares, syncs = null_gpu.run(step_on_gpu, kind, dtype, length, given, **options)
    assert (calls, syncs) == ({kernel}, waits)
    assert not squares


class Bare(nn.Module):
    """Little but attention, so that its kernel's memory is most of the peak."""

    def __init__(self, dtype, mask, key_heads=8):
        super().__init__()
        self.mask = mask
        self.q, self.k, self.v = (
            nn.Parameter(torch.empty(1, 8192, heads, 128, dtype=dtype, device="cuda"))
            for heads in (32, key_heads, key_heads)
        )

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device)
        mask = self.mask and self.mask(places[:, None], places, ids)
        q, k, v = (t.transpose(1, 2) for t in (self.q, self.k, self.v))
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=True
        ).transpose(1, 2)


BARE = {
    "causal": (HALF, None),
    "causal in float32": (torch.float32, None),
    "ungrouped in float32": (torch.float32, None, 32),
    "a window": (HALF, lambda i, j, _: (j <= i) & (j > i - 1024)),
    "padding": (HALF, lambda i, j, ids: (j <= i) & (ids > 0)[:, None, None]),
    "both sides in float32": (torch.float32, lambda i, j, _: (i - j).abs() < 3000),
    "dense": (HALF, lambda i, j, _: (j <= i) | (j < 16)),
    "float64": (torch.float64, None, 32),
}


def peaks_of_bare_attention(name):
    ids = torch.zeros(1, 8192, dtype=torch.long, device="cuda")
    # A plan counts cuBLAS's workspaces, which come with the first products.
    nn.Linear(8, 8, bias=False, device="cuda")(torch.empty(8, 8, device="cuda")).sum().backward()
    model = Bare(*BARE[name])
    sharded = shardplan.parallelize(model, (ids,), join(1), optimizer="sgd", memory="70GiB")
    del model
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    y = sharded(ids).to_local()
    y.backward(torch.empty_like(y))
    return torch.cuda.max_memory_allocated(), sharded.plan.message.peak_bytes


@pytest.mark.parametrize("name", BARE if THOROUGH else ["causal", "causal in float32", "padding"])
def test_the_peak_is_that_of_the_kernel_that_runs(null_gpu, name):
    allocated, predicted = null_gpu.run(peaks_of_bare_attention, name)
    # A tile's scratch is freed before its gradients are padded, but a plan counts both.
    assert (0.88 if name.startswith("both sides") else 0.95) < allocated / predicted < 1.01


class Causal(nn.Module):
    def __init__(self, mask=None, dropout=0.0):
        super().__init__()
        self.mask, self.dropout, self.scale = mask, dropout, nn.Parameter(torch.ones(()))

    def forward(self, q, k):
        mask = self.mask and self.mask(torch.arange(q.shape[2], device=q.device))
        for _ in range(3):
            q = functional.scaled_dot_product_attention(
                q * self.scale, k, k, mask, self.dropout, is_causal=mask is None
            )
        return q


def causal_plan(daemon, mask=None, mesh=1, dropout=0.0, **options):
    x = torch.empty(1, 8, 32768, 128, dtype=HALF, device="meta")
    return shardplan.plan(
        Causal(mask, dropout).to(HALF), (x, x), mesh, server=daemon.address, **options
    )


def attention_of(plan):
    return next(s for s in plan.message.strategies if "attention" in s.op)


@pytest.mark.parametrize(("dropout", "share"), [(0.1, 7 / 16), (0, 1 / 4)])
def test_a_split_sequence_is_priced_as_its_busiest_rank_runs(daemon, dropout, share):
    """With dropout the ranks' work is not balanced. The rest of the time is traffic."""
    whole = causal_plan(daemon, dropout=dropout)
    split = causal_plan(daemon, mesh=4, dropout=dropout, **SEQUENCE)
    seconds = [attention_of(plan).forward_seconds for plan in (split, whole)]
    assert share * 0.95 < seconds[0] / seconds[1] < share + 0.08
    assert split.message.peak_bytes < 8192 * 32768 * 2


def routes_on_gpu():
    """By case: the kernel, the heads of its keys, and how often the host waits in two layers."""
    length, found = 2048, {}
    places = torch.arange(length)[None]
    for name, (dtype, described) in {
        "last queries": (HALF, {"offset": 1536}),
        "last queries in float32": (torch.float32, {"offset": 1536}),
        "window": (HALF, {"lowest": -99}),
        "ones": (HALF, {"key_mask": places >= 0}),
        "padding": (HALF, {"key_mask": places > 9}),
        "padding and window in float32": (torch.float32, {"key_mask": places > 9, "lowest": -99}),
        "one document": (HALF, {"segments": places.int() * 0}),
        "documents": (HALF, {"segments": places // 300}),
    }.items():
        q, k = (torch.empty(1, heads, length, 64, dtype=dtype, device="cuda") for heads in (8, 2))
        q = q.requires_grad_()[:, :, described.get("offset", 0) :]
        on_gpu = {key: x.cuda() if torch.is_tensor(x) else x for key, x in described.items()}
        # The null GPU computes nothing, so the host gets the vectors' values from here.
        vector = described.get("key_mask", described.get("segments"))
        with (
            mock.patch.object(torch.Tensor, "all", autospec=True) as read_all,
            mock.patch.object(torch.Tensor, "cpu", return_value=vector) as read_whole,
            Kernels(length) as kernels,
        ):
            read_all.return_value = name == "ones"
            for _ in range(2):
                attention(q, k, k, highest=0, **on_gpu).sum().backward()
        assert not kernels.squares, name
        (call,) = kernels.calls
        found[name] = *call, read_all.call_count + read_whole.call_count
    return found


def test_no_route_on_cuda_builds_a_mask_or_reads_a_vector_twice(null_gpu):
    assert null_gpu.run(routes_on_gpu) == {
        "last queries": ("_flash_attention_forward", 2, 0),
        "last queries in float32": ("_efficient_attention_forward", 8, 0),
        "window": ("_flash_attention_forward", 2, 0),
        "ones": ("_flash_attention", 2, 1),
        "padding": ("_efficient_attention_forward", 8, 1),
        "padding and window in float32": ("_efficient_attention_forward", 8, 0),
        "one document": ("_flash_attention", 2, 1),
        "documents": ("_flash_attention_forward", 2, 1),
    }


def test_a_mask_that_is_not_recognised_is_held_once_and_has_a_warning(daemon):
    with pytest.warns(UserWarning, match=r"'scaled_dot_product_attention'.*\[32768,32768\]"):
        plan = causal_plan(daemon, lambda i: (i[:, None] >= i) | (i < 4))
    assert plan.message.peak_bytes < 2 * 32768**2 * 2


def test_an_earlier_client_gets_no_newer_format_than_it_can_run(daemon):
    graph = graph_message(torch.export.export(torch.nn.Linear(8, 8), (torch.empty(4, 8),)))
    for stated, given in [(0, 1), (1, 1), (2, 2), (3, 3), (9, 3)]:
        request = planner_pb2.PlanRequest(graph=graph, mesh=[2], max_format_version=stated)
        request.options.graph_version = 2
        plan = rpc.call("Planner/MakePlan", request, planner_pb2.PlanResponse, daemon.address).plan
        asked = planner_pb2.GetPlanRequest(key=plan.key, max_format_version=stated)
        again = rpc.call("Planner/GetPlan", asked, planner_pb2.PlanResponse, daemon.address).plan
        assert plan.format_version == again.format_version == given
    request.max_format_version, request.options.pipeline = 2, "2"
    with pytest.raises(shardplan.ShardplanError, match="pipeline needs a caller that can run it"):
        rpc.call("Planner/MakePlan", request, planner_pb2.PlanResponse, daemon.address)


def test_an_earlier_client_gets_attention_as_it_is_written(daemon):
    x = torch.empty(2, 2, 16, 8)
    exported = torch.export.export(Causal(lambda i: i[:, None] - 3 < i), (x, x + 1))
    request = planner_pb2.PlanRequest(graph=graph_message(exported), mesh=[2])
    ops = {}
    for version in (0, 1, 2):
        request.options.graph_version = version
        plan = rpc.call("Planner/MakePlan", request, planner_pb2.PlanResponse, daemon.address).plan
        ops[version] = attention_of(shardplan.Plan(planner_pb2.PlanResponse(plan=plan))).op
        assert plan.options.graph_version == min(version, 1)
        asked = planner_pb2.VerifyRequest(graph=request.graph, plan=plan)
        verified = rpc.call("Planner/VerifyPlan", asked, planner_pb2.VerifyResponse, daemon.address)
        assert verified.simulated_peak_bytes == plan.peak_bytes
    assert ops[0] == "aten.scaled_dot_product_attention.default"
    assert ops[1] == ops[2] == "shardplan.attention.default"
