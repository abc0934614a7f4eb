"""Frozen models from transformers with LoRA adapters, on the modules that peft picks for them."""

from . import transformers_text
from .common import Entry


def entry(base_name, task, **settings):
    base = transformers_text.MODELS[base_name]

    def build():
        import peft

        return peft.get_peft_model(base.build(), peft.LoraConfig(task_type=task, **settings))

    return Entry("lora", build, base.batch)


MODELS = {
    "lora-llama": entry("llama", "CAUSAL_LM"),
    "lora-gpt2": entry("gpt2", "CAUSAL_LM", fan_in_fan_out=True),
    "lora-roberta": entry("roberta", "SEQ_CLS"),
    "lora-t5": entry("t5", "SEQ_2_SEQ_LM"),
    "dora-qwen2": entry("qwen2", "CAUSAL_LM", use_dora=True),
}
