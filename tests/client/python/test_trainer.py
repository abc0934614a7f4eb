"""transformers' and TRL's trainers log the numbers that the stock ones do under DDP."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers
from fine_tuning import (
    FEWEST_LAYERS,
    VOCABULARY,
    assert_same_weights,
    collate,
    launched,
    sentences,
    small,
    thorough,
    with_lora,
)
from oracle import opaque_modules
from ranks import Ranks, device_mesh, on_pair
from torch.distributed.tensor import DTensor

import shardplan
from support.samples import THOROUGH

PRELOAD = [
    "shardplan.integrations.transformers",
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
]
_TIMINGS = ("runtime", "per_second", "preparation_time")
FSDP = {"baseline": "fsdp"}


def arguments(folder, kind=None, **settings):
    defaults = {
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        # A gradient that is 0 but for rounding must not become a whole step.
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    return (kind or transformers.TrainingArguments)(str(folder), **defaults | settings)


def trainer_of(model, folder, options=None, keywords=None, **settings):
    """The stock one, unless there are options."""
    from shardplan.integrations.transformers import Trainer

    data = {"train_dataset": sentences(24), "eval_dataset": sentences(5, 1)}
    data |= {"data_collator": collate, **(keywords or {})}
    args = arguments(folder, remove_unused_columns=False, **settings)
    if options is None:
        return transformers.Trainer(model, args, **data)
    return Trainer(model, args, shardplan=options, **data)


def logs_of(trainer, after=0):
    return {
        (entry["step"], name): value
        for entry in trainer.state.log_history
        for name, value in entry.items()
        if entry["step"] > after
        and not name.endswith(_TIMINGS)
        and not (after and name in ("train_loss", "total_flos"))
    }


def assert_same_training(ours, stock, tolerance=2e-5):
    stock.train(), ours.train()
    logs = [logs_of(ours), logs_of(stock)]
    for entries in logs if not getattr(stock, "ref_model", True) else ():
        # DPO's model starts as its own reference, so rounding decides which answer wins.
        del entries[1, "rewards/accuracies"]
    assert logs[0] == pytest.approx(logs[1], rel=tolerance, abs=tolerance)
    assert all(isinstance(parameter, DTensor) for parameter in ours.model.parameters())
    assert_same_weights(ours.model, stock.model, tolerance)


@on_pair
def test_a_language_model_trains_as_under_ddp_and_in_place(mesh, tmp_path):
    def mean_logit(evaluated):
        return {"logit": evaluated.predictions.mean()}

    settings = {"eval_strategy": "steps", "eval_steps": 2}
    settings["keywords"] = {"compute_metrics": mean_logit}
    model, plain = (small("LlamaForCausalLM", tie_word_embeddings=True) for _ in range(2))
    with launched() as warnings:
        ours = trainer_of(model, tmp_path, {"baseline": "tp"}, **settings)
        assert_same_training(ours, trainer_of(plain, tmp_path, **settings))
        assert not warnings() and not opaque_modules(model)
    assert ours.model is model and isinstance(model, transformers.LlamaForCausalLM)
    prompt = sentences(2)[dist.get_rank()][None]
    assert torch.equal(*(m.generate(prompt, max_new_tokens=4) for m in (model, plain)))
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(type(plain).from_pretrained(tmp_path / "saved"), plain)


def collate_classes(rows):
    return {**collate(rows), "labels": torch.stack([row[0] % 2 for row in rows])}


def collate_masked(rows):
    batch = collate(rows)
    return {**batch, "labels": batch["labels"].masked_fill(batch["labels"] % 3 == 0, -100)}


def collate_on_the_left(rows):
    return {name: tensor.flip(1) for name, tensor in collate(rows).items()}


# The model, its configuration, the training's settings, and why each rank runs its own rows.
CASES = {
    "classes": ("BertForSequenceClassification", {}, {"collate": collate_classes}, None),
    "token means": ("T5ForConditionalGeneration", {}, {}, None),
    "masked tokens": ("BertForMaskedLM", {}, {"collate": collate_masked}, None),
    "counts by rank": ("GPT2LMHeadModel", {}, {"average_tokens_across_devices": False}, "differs"),
    "smoothing": ("GPT2LMHeadModel", {}, {"label_smoothing_factor": 0.1}, None),
    "checkpointing": ("LlamaForCausalLM", {}, {"activation_checkpointing": True}, None),
    "evaluation first": ("LlamaForCausalLM", {}, {"eval_on_start": True}, None),
    "left padding": ("LlamaForCausalLM", {}, {"collate": collate_on_the_left}, None),
    "left padding, added mask": (
        "LlamaForCausalLM",
        {"attn_implementation": "eager"},
        {"collate": collate_on_the_left},
        "begin with padding",
    ),
    "offload": ("LlamaForCausalLM", {}, {"options": {"offload": "optimizer"}}, None),
    "experts": ("MixtralForCausalLM", {}, {}, None),
    "balanced experts": ("MixtralForCausalLM", {"output_router_logits": True}, {}, "own rows"),
    "whole batch": (
        "LlamaForCausalLM",
        {},
        {
            "options": {"batch": "local"},
            "per_device_eval_batch_size": 1,
            "dataloader_drop_last": True,
        },
        None,
    ),
    "bfloat16": ("LlamaForCausalLM", {}, {"bf16": True, "tolerance": 3e-2}, None),
}


@thorough
@pytest.mark.parametrize("case", CASES)
@on_pair
def test_other_losses_are_those_of_ddp(mesh, tmp_path, case):
    kind, configuration, settings, reason = CASES[case]
    settings = dict(settings)
    options, tolerance = FSDP | settings.pop("options", {}), settings.pop("tolerance", 2e-5)
    settings["keywords"] = {"data_collator": settings.pop("collate", collate)}
    with launched() as warnings:
        ours, stock = (
            trainer_of(small(kind, **configuration), tmp_path, given, **settings)
            for given in (options, None)
        )
        assert_same_training(ours, stock, tolerance)
        assert [reason in text for text in warnings()][:1] == [True] if reason else not warnings()
        assert ("_offloads_state" in vars(ours.optimizer.optimizer)) == (case == "offload")
        assert ours.evaluate()["eval_loss"] == pytest.approx(
            stock.evaluate()["eval_loss"], rel=tolerance
        )


class Bigrams(torch.nn.Module):
    """A Trainer also takes models that are not transformers'."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, 6)
        self.head = torch.nn.Linear(6, VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.embedding(input_ids))
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


@on_pair
def test_the_first_trainer_to_run_sets_the_precision_and_none_changes_options(mesh, tmp_path):
    for options in (None, FSDP):
        model = Bigrams()
        with launched():
            trainer_of(model, tmp_path, options)
        for bf16 in (True, False):
            with launched():
                trainer = trainer_of(model, tmp_path, options, bf16=bf16)
                logits = torch.tensor(trainer.predict(sentences(4)).predictions)
            assert torch.equal(logits, logits.bfloat16().float()), (options, bf16)
    with launched(), pytest.raises(shardplan.InputError, match="with another 'baseline'"):
        trainer_of(model, tmp_path, {"baseline": "ddp"}).train()


def model_to_resume(form, seed):
    torch.manual_seed(seed)
    if form == "lora":
        return with_lora(small("LlamaForCausalLM"))
    return Bigrams() if form == "own" else small("LlamaForCausalLM", seed=seed)


def train_and_save(folder, form):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    settings["keywords"] = {"data_collator": collate_alike} if form == "own" else {}
    options = {"mesh": (2, 2), "random_seed": 3}
    with launched():
        model = model_to_resume(form, 0)
        trainer = trainer_of(model, folder, options, gradient_accumulation_steps=1, **settings)
        trainer.train()
    return logs_of(trainer, after=2)


def collate_alike(rows):
    """A mean over each rank's labels is then the same for any number of ranks."""
    return collate([row[:4] for row in rows])


def resume(folder, form, start):
    with torch.device("meta" if start == "meta" else "cpu"):
        model = model_to_resume(form, 5)
    if start == "sharded":
        example = collate(sentences(2))
        model = shardplan.parallelize(model, (), device_mesh((2,)), example, batch="local", **FSDP)
    options = {"stock": None, "sharded": {}}.get(start, FSDP)
    keywords = {"data_collator": collate_alike} if form == "own" else {}
    with launched():
        trainer = trainer_of(model, folder / start, options, keywords, max_steps=4)
        trainer.train(str(folder / "checkpoint-2"))
        trainer.save_model()
    return logs_of(trainer, after=2)


@pytest.mark.parametrize("form", ["own", *["llama", "lora"] * THOROUGH])
def test_a_run_on_four_ranks_resumes_on_two(ranks, pair, tmp_path, form):
    expected = ranks.run(train_and_save, tmp_path, form)[0]
    saved = os.listdir(tmp_path / "checkpoint-2")
    assert ("adapter_model.safetensors" if form == "lora" else "model.safetensors") in saved
    for start in ["stock", "real" if form == "lora" else "meta", *["sharded"] * THOROUGH]:
        assert pair.run(resume, tmp_path, form, start)[0] == pytest.approx(expected, rel=2e-5)


@thorough
@on_pair
def test_a_tuned_prompt_is_saved_and_loaded(mesh, tmp_path):
    import peft

    def prompted():
        config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
        return peft.get_peft_model(small("LlamaForCausalLM"), config)

    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    with launched():
        ours, stock = (
            trainer_of(prompted(), tmp_path / name, options, **settings)
            for name, options in (("ours", FSDP), ("stock", None))
        )
        assert_same_training(ours, stock)
    shardplan.load_pretrained(ours.model, tmp_path / "ours/checkpoint-1")
    base = small("LlamaForCausalLM")
    earlier = peft.PeftModel.from_pretrained(base, tmp_path / "stock/checkpoint-1")
    assert_same_weights(ours.model, earlier)


@thorough
@on_pair
def test_the_best_model_is_loaded_at_the_end(mesh, tmp_path):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1}
    settings |= {"save_steps": 1, "load_best_model_at_end": True, "metric_for_best_model": "luck"}

    def luck():
        scores = iter([1, 3, 2])
        return {"compute_metrics": lambda _: {"luck": next(scores)}}

    with launched():
        ours, stock = (
            trainer_of(small("LlamaForCausalLM"), tmp_path / name, options, luck(), **settings)
            for name, options in (("ours", FSDP), ("stock", None))
        )
        assert_same_training(ours, stock)
    assert ours.state.best_global_step == 2


@thorough
@on_pair
def test_a_seq2seq_trainer_predicts_by_generating(mesh, tmp_path):
    from shardplan.integrations.transformers import TrainerMixin

    def predictions(kind, **keywords):
        settings = {"predict_with_generate": True, "generation_max_length": 5, "max_steps": 1}
        settings["remove_unused_columns"] = False
        args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **settings)
        # Two, since the stock one does not wrap a model in DDP once it has predicted.
        trainers = [
            kind(small("T5ForConditionalGeneration"), args, collate, sentences(8), **keywords)
            for _ in range(2)
        ]
        trainers[1].train()
        return [trainer.predict(sentences(5, 1)).predictions.tolist() for trainer in trainers]

    ours = type("Ours", (TrainerMixin, transformers.Seq2SeqTrainer), {})
    with launched():
        assert predictions(ours, shardplan=FSDP) == predictions(transformers.Seq2SeqTrainer)


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w1")
    made = tokenizers.Tokenizer(words)
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, pad_token="w0", eos_token="w2"
    )


def texts(count, **seeds):
    import datasets

    def text(tokens):
        return "".join(f"w{token} " for token in tokens)

    columns = {name: list(map(text, sentences(count, seed))) for name, seed in seeds.items()}
    return datasets.Dataset.from_dict(columns)


@pytest.mark.parametrize(
    ("method", "form"),
    [("SFT", "lora"), ("DPO", "full")]
    + [("SFT", "full"), ("SFT", "sharded"), ("DPO", "lora"), ("DPO", "precomputed")] * THOROUGH,
)
@on_pair
def test_trl_trains_as_under_ddp(mesh, tmp_path, method, form):
    import datasets
    import peft
    import trl

    from shardplan.integrations.transformers import TrainerMixin

    stock_class = getattr(trl, f"{method}Trainer")

    class Ours(TrainerMixin, stock_class):
        pass

    def make(kind, **keywords):
        layers = {} if form == "lora" else FEWEST_LAYERS
        model = small("LlamaForCausalLM", **layers)
        settings = {"eval_strategy": "steps", "eval_steps": 3} if THOROUGH else {}
        columns = {"text": 0} if method == "SFT" else {"prompt": 0, "chosen": 1, "rejected": 2}
        data = texts(24, **columns)
        if form == "lora":
            keywords["peft_config"] = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"])
        elif form == "precomputed":
            settings["precompute_ref_log_probs"] = True
            if dist.get_rank() == 0:
                data.save_to_disk(tmp_path / kind.__name__)
            dist.barrier()
            data = datasets.load_from_disk(tmp_path / kind.__name__)
        elif method == "DPO":
            keywords["ref_model"] = small("LlamaForCausalLM", seed=1, **layers)
        if form == "sharded" and keywords.pop("shardplan", None):
            model = shardplan.parallelize(model, (), mesh, collate(sentences(2)), batch="local")
        config = getattr(trl, f"{method}Config")
        args = arguments(tmp_path, config, pad_to_multiple_of=None, **settings)
        data = {"train_dataset": data, "eval_dataset": data.select(range(5))}
        return kind(model, args=args, processing_class=tokenizer(), **data, **keywords)

    with launched() as warnings:
        ours, stock = make(Ours, shardplan=FSDP), make(stock_class)
        assert_same_training(ours, stock, 1e-4)
        assert not warnings()
    # No step was captured anew, and only TRL's own kernel runs eagerly.
    variants = ours.model._parallel._caller.variants.known
    assert len(variants) <= 6 and all(variant.capture.trace for variant in variants)
    if form == "lora":
        merged = ours.model.merge_and_unload()
        assert_same_weights(ours.model, stock.model, 1e-4)
        assert_same_weights(merged, stock.model.merge_and_unload(), 1e-4)


def train_alone(folder):
    ours, stock = (small("LlamaForCausalLM") for _ in range(2))
    with pytest.warns(UserWarning, match="without a plan, so baseline has no effect"):
        trainer_of(ours, folder, FSDP).train()
    trainer_of(stock, folder).train()
    assert_same_weights(ours, stock, 0)


def test_a_single_process_is_told_that_its_options_do_nothing(tmp_path):
    with Ranks(1) as alone:
        alone.run(train_alone, tmp_path)


@on_pair
def test_what_cannot_be_done_right_is_refused_by_name(mesh, tmp_path):
    import accelerate

    from shardplan.integrations.transformers import TrainerMixin

    def refused(text, model=None, options=FSDP, **settings):
        with launched(), pytest.raises(shardplan.InputError, match=text):
            trainer_of(model or small("LlamaForCausalLM"), tmp_path, options, **settings).train()

    refused("optim='adafactor'", optim="adafactor")
    refused("auto_find_batch_size", auto_find_batch_size=True)
    refused("torch.compile", torch_compile=True)
    refused("did you mean 'baseline'", options={"baselin": "fsdp"})
    refused("shardplan.step", options={"pipeline": 2})
    refused("the job's 2 ranks", options={"mesh": "2x2"})
    with pytest.raises(shardplan.InputError, match="must come first"):
        type("Mine", (transformers.Seq2SeqTrainer, TrainerMixin), {})
    linear = shardplan.parallelize(torch.nn.Linear(2, 2), (torch.ones(2, 2),), mesh)
    refused('batch="local"', linear, {})
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    stages = shardplan.parallelize(layers, (torch.ones(2, 2),), mesh, batch="local", pipeline=2)
    refused("a pipelined model needs shardplan.step", stages, {})
    with launched(), pytest.raises(shardplan.InputError, match="a pipelined model needs"):
        accelerate.Accelerator(cpu=True).prepare(stages)
