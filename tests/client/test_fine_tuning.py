"""From the wheel: a pretrained model is fine-tuned on four ranks, resumed on two, and asked."""

import json
import os
import sys
from pathlib import Path

import pytest
from test_install import installed, source  # noqa: F401

from support.samples import THOROUGH

NAME = "distilbert/distilgpt2"
SCRIPT = Path(__file__).with_name("learn_a_sentence.py")


@pytest.mark.skipif(not THOROUGH, reason="it trains 82M parameters in six new processes")
def test_distilgpt2_learns_a_sentence_on_four_ranks_and_then_two(installed, tmp_path):  # noqa: F811
    import huggingface_hub
    import transformers
    from learn_a_sentence import ANSWER, QUESTION

    try:
        plain = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    environment = {
        "PATH": f"{installed.site / 'bin'}:{os.defpath}",
        "HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE,
        "GLOO_SOCKET_IFNAME": "lo",
    }

    def launch(ranks, *checkpoint):
        folder = tmp_path / str(ranks)
        torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone")
        script = (SCRIPT, NAME, folder, *checkpoint)
        installed(*torchrun, f"--nproc-per-node={ranks}", *script, env=environment)
        return json.loads((folder / "report.json").read_text())

    try:
        first, resumed = launch(4), launch(2, tmp_path / "4/checkpoint-4")
    finally:
        installed("shardplan", "daemon", "stop")
    ids = tokenizer(QUESTION + ANSWER, return_tensors="pt").input_ids
    assert Path(first["package"]).is_relative_to(installed.site)
    assert first["losses"][0] == pytest.approx(plain(ids, labels=ids).loss.item(), rel=1e-4)
    assert resumed["losses"] == pytest.approx(first["losses"], rel=1e-3)
    assert first["tokens"] == resumed["tokens"] == ids.tolist()
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "2/tuned")
    question = tokenizer(QUESTION, return_tensors="pt")
    assert tuned.generate(**question, max_length=ids.shape[1]).tolist() == ids.tolist()
