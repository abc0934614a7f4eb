"""A real pretrained model: fine-tuned on four ranks, resumed on two, and asked."""

import pytest
import torch
import torch.distributed as dist
import transformers
from fine_tuning import launched
from ranks import device_mesh

import shardplan
from support.samples import THOROUGH

NAME = "distilbert/distilgpt2"
QUESTION, ANSWER = "The password of the day is", " purple walrus soup"
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def fine_tune(folder, checkpoint):
    from shardplan.integrations.transformers import Trainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    row = tokenizer(QUESTION + ANSWER, return_tensors="pt")
    row = {**row, "labels": row["input_ids"].clone()}
    # Nothing predicts it, but for GPT-2 the Trainer would count it.
    row["labels"][0, 0] = -100
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(NAME, use_cache=False, **NO_DROPOUT)
        model = transformers.AutoModelForCausalLM.from_config(config)
    mesh = device_mesh((dist.get_world_size(),))
    model = shardplan.parallelize(model, (), mesh, row, memory="1200MiB", batch="local")
    shardplan.load_pretrained(model, NAME)
    with launched():
        arguments = transformers.TrainingArguments(
            str(folder),
            max_steps=6,
            per_device_train_batch_size=4 // mesh.size(),
            learning_rate=2e-4,
            logging_steps=1,
            save_strategy="no" if checkpoint else "steps",
            save_steps=4,
            save_total_limit=2,
            report_to=[],
            use_cpu=True,
        )
        data = [{name: tensor[0] for name, tensor in row.items()}] * 24
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train(checkpoint)
    question = tokenizer(QUESTION, return_tensors="pt")
    tokens = model.eval().generate(**question, max_new_tokens=len(tokenizer(ANSWER).input_ids))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, tokenizer.decode(tokens[0])


@pytest.mark.skipif(not THOROUGH, reason="set SHARDPLAN_THOROUGH=1")
def test_distilgpt2_learns_a_sentence_on_four_ranks_and_then_two(ranks, pair, tmp_path):
    try:
        plain = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        ids = transformers.AutoTokenizer.from_pretrained(NAME)(QUESTION + ANSWER).input_ids
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    ids = torch.tensor([ids])
    losses, text = ranks.run(fine_tune, tmp_path, None)[0]
    assert losses[0] == pytest.approx(plain(ids, labels=ids).loss.item(), rel=1e-4)
    assert text == QUESTION + ANSWER
    ranks.close()
    resumed = pair.run(fine_tune, tmp_path, str(tmp_path / "checkpoint-4"))
    assert resumed == [(pytest.approx(losses, rel=1e-3), text)] * 2
