"""What is meant for real GPUs runs to its end on the null GPU, where times mean nothing."""

import os
import subprocess
import sys

import pytest
import torch

from null_gpu import Card, join
from shardplan import calibrate
from shardplan.gpu_check import steps
from shardplan.gpu_check.models import ConvNet, Decoder, VisionTransformer


def calibrated():
    return calibrate.measure(join(2, 4))


def test_calibrate_measures_every_figure_of_a_gpu(null_gpu, pb):
    profile = null_gpu.run(calibrated, card=Card(name="NVIDIA A100-SXM4-80GB"))
    assert profile["profile"] == "a100"
    assert set(profile) == set(pb.Cluster.DESCRIPTOR.fields_by_name)
    assert 1e-7 < profile["host_op_seconds"] < 1e-2


def measured_step(kind, sizes, rows):
    mesh = join(2)
    with torch.device("cuda"):
        model = kind(*sizes)
        batch = model.batch(rows)
    return steps.measure(model, batch, mesh, compute_dtype="bfloat16")


@pytest.mark.parametrize(
    "case",
    [(Decoder, (1024, 2, 4096), 4), (VisionTransformer, (1024, 2), 256), (ConvNet, (64, 1), 512)],
)
def test_the_gpu_check_sets_a_step_beside_its_prediction(null_gpu, case):
    predicted, measured = null_gpu.run(measured_step, *case)
    assert predicted.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)
    assert f"{measured.peak_bytes / 2**30:.1f} / " in steps.row("model", predicted, measured)


def test_the_gpu_check_says_so_if_there_is_no_gpu():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "shardplan.gpu_check"]
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs a GPU" in done.stderr
