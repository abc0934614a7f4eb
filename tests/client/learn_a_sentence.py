"""A user's script: `torchrun ... learn_a_sentence.py MODEL FOLDER [CHECKPOINT]`."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import shardplan
from shardplan.integrations.transformers import Trainer

QUESTION, ANSWER = "The password of the day is", " purple walrus soup"
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def main(name, folder, checkpoint=None):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    row = tokenizer(QUESTION + ANSWER, return_tensors="pt")
    row = {**row, "labels": row["input_ids"].clone()}
    # Nothing predicts it, but for GPT-2 the Trainer would count it.
    row["labels"][0, 0] = -100
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name, use_cache=False, **NO_DROPOUT)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model = shardplan.parallelize(model, (), mesh, row, memory="1200MiB", batch="local")
    shardplan.load_pretrained(model, name)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=4 // mesh.size(),
        learning_rate=2e-4,
        logging_steps=1,
        save_strategy="no" if checkpoint else "steps",
        save_steps=4,
        report_to=[],
        use_cpu=True,
    )
    data = [{key: tensor[0] for key, tensor in row.items()}] * 24
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train(checkpoint)
    question = tokenizer(QUESTION, return_tensors="pt")
    tokens = model.eval().generate(**question, max_new_tokens=len(tokenizer(ANSWER).input_ids))
    model.save_pretrained(Path(folder, "tuned"))
    if dist.get_rank() == 0:
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        report = {"package": shardplan.__file__, "losses": losses, "tokens": tokens.tolist()}
        Path(folder, "report.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
