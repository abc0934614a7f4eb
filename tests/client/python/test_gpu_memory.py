"""On the null GPU, a plan's peak is the CUDA allocator's, and its limit is what the card has."""

import warnings

import full_size
import pytest
import torch

import shardplan
from null_gpu import MIB, Card, join
from shardplan.graph import graph_message

GIB = 1 << 30
TWO_LAYERS = {"num_hidden_layers": 2}
FEW_WORDS = TWO_LAYERS | {"vocab_size": 1024}


@pytest.mark.parametrize(
    ("case", "options"),
    [
        pytest.param(("llama-8b", (2,), 2, 64, TWO_LAYERS), {}, id="update"),
        pytest.param(("llama-8b", (8, 8), 64, 512, TWO_LAYERS), {"baseline": "fsdp"}, id="buffers"),
        pytest.param(
            ("llama-8b", (2, 4), 4, 8192, FEW_WORDS),
            {"baseline": "tp", "microbatches": 2},
            id="activations",
        ),
        pytest.param(
            ("mixtral", (4, 8), 32, 512, {"num_hidden_layers": 1}),
            {"baseline": "fsdp"},
            id="fewer-experts-than-ranks",
        ),
        pytest.param(
            ("resnet-50", (8,), 2048, 224, {"depths": [1, 1, 1, 1]}),
            {"recompute": "always"},
            id="batch-norm",
        ),
    ],
)
def test_the_peak_is_the_allocators(null_gpu, case, options):
    peaks = null_gpu.run(full_size.peaks, *case, **options)
    assert peaks.predicted == pytest.approx(peaks.allocated, rel=0.05)


@pytest.mark.parametrize(("schedule", "stage"), [("zbv", 0), ("1f1b", 1)])
def test_a_stages_peak_is_the_allocators(null_gpu, schedule, stage):
    options = {"schedule": schedule, "microbatches": 3, "baseline": "fsdp", "recompute": "always"}
    case = "llama-8b", (2, 2), 2, 8192, stage, FEW_WORDS | {"num_hidden_layers": 4}
    predicted, allocated = null_gpu.run(full_size.stage_peaks, *case, **options)
    assert predicted == pytest.approx(allocated, rel=0.05)


def limits(taken=0, others_lack=0, fraction=1.0, allocator="", **options):
    """The plan's profile and limit, and the warnings."""
    torch._C._accelerator_setAllocatorSettings(allocator)
    mesh = join(2)
    gather = torch.distributed.all_gather_object

    def second_rank_has_less(gathered, value, group=None):
        gather(gathered, value, group)
        if hasattr(value, "free_bytes"):
            gathered[1] = value._replace(free_bytes=value.free_bytes - others_lack)

    torch.distributed.all_gather_object = second_rank_has_less
    torch.cuda.set_per_process_memory_fraction(fraction)
    _held = torch.empty(taken, dtype=torch.uint8, device="cuda")
    torch.empty(GIB, dtype=torch.uint8, device="cuda")  # cached, and so free
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = torch.empty(4, 8, device="cuda")
        plan = shardplan.parallelize(torch.nn.Linear(8, 8), (x,), mesh, **options).plan.message
    ours = [str(each.message) for each in caught if "shardplan" in str(each.message)]
    return plan.cluster.profile, plan.options.memory_bytes, ours


@pytest.mark.parametrize(
    ("name", "mebibytes", "profile", "is_known"),
    [
        ("NVIDIA A100-SXM4-40GB", 40326, "a100-40gb", True),
        ("NVIDIA L40S", 45373, "l40s", True),
        ("NVIDIA GeForce RTX 4090", 24080, "h100", False),
        ("NVIDIA RTX PRO 6000 Blackwell", 97250, "h100", False),
    ],
)
def test_a_card_is_planned_with_its_own_memory(null_gpu, name, mebibytes, profile, is_known):
    chosen, limit, warned = null_gpu.run(limits, card=Card(name, mebibytes * MIB))
    assert chosen == profile
    assert 0.7 * mebibytes < limit / MIB < 0.9 * mebibytes
    assert [name in text for text in warned] == ([] if is_known else [True])


def test_the_limit_is_of_what_is_free_on_the_fullest_rank(null_gpu):
    def limit(mebibytes=80 << 10, **options):
        return null_gpu.run(limits, card=Card(memory_bytes=mebibytes * MIB), **options)[1]

    half = limit(40 << 10)
    assert limit(taken=40 * GIB) == limit(others_lack=40 * GIB) == limit(fraction=0.5) == half
    assert limit(taken=40 * GIB, memory="70GiB") == 70 * GIB
    assert limit() < 74 * GIB < limit(allocator="expandable_segments:True") < 78 * GIB


def run_a_plan_for_another_card():
    model, x = torch.nn.Linear(8, 8), torch.empty(1 << 26, 8, device="meta")
    plan = shardplan.plan(model, (x,), 1)
    with pytest.warns(UserWarning, match=r"this GPU has 1\.0 GiB free"):
        shardplan.parallelize(model, (x,), join(1), plan=plan)


def test_a_given_plan_that_cannot_fit_gets_a_warning(null_gpu):
    null_gpu.run(run_a_plan_for_another_card, card=Card(memory_bytes=GIB))


def test_a_little_less_free_memory_finds_the_same_plan(daemon, pb):
    graph = graph_message(torch.export.export(torch.nn.Linear(8, 8), (torch.empty(4, 8),)))

    def key(free_bytes):
        options = pb.PlanOptions(free_bytes=free_bytes)
        request = pb.PlanRequest(graph=graph, mesh=[2], options=options)
        return daemon.call("Planner/MakePlan", request).plan.key

    keys = [key(78 * GIB - lack * MIB) for lack in range(0, 200, 20)]
    assert len(set(keys)) <= 2
    assert key(70 * GIB) not in keys
