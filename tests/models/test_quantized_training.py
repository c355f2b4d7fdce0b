"""What a user asks to train in a quantized model is trained, or refused."""

import pickle

import peft
import pytest
import torch
import transformers
from families import COMMON, batch_of, model_of
from torch import nn

import dsops
from dsops.nn import QuantizedLinear

FROZEN = "quantized.* frozen"


def quantized(model, **options):
    return dsops.quantize_model(model, progress=False, **options)


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def task_model(family, task="SequenceClassification"):
    config = transformers.AutoConfig.for_model(family, **COMMON, num_labels=3)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def changed_by_a_step(model, **batch):
    before = {name: p.clone() for name, p in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(**batch).loss.backward()
    optimizer.step()
    return {name for name, p in model.named_parameters() if not torch.equal(p, before[name])}


@pytest.mark.parametrize("skip", [None, ["0"]])
@pytest.mark.parametrize(
    ("family", "task", "heads"),
    [
        ("llama", "SequenceClassification", ["score"]),
        ("bert", "SequenceClassification", ["classifier", "bert.pooler.dense"]),
        ("roberta", "SequenceClassification", ["classifier.dense", "classifier.out_proj"]),
        ("gpt2", "TokenClassification", ["classifier"]),
    ],
)
def test_a_head_trains(family, task, heads, skip):
    model = quantized(task_model(family, task), skip=skip)
    assert quantized_names(model)
    tokens = batch_of()["input_ids"][:1]
    labels = tokens % 3 if task == "TokenClassification" else torch.tensor([2])
    changed = changed_by_a_step(model, input_ids=tokens, labels=labels)
    assert {f"{head}.weight" for head in heads} <= changed


def test_a_head_of_the_users_own_is_left():
    head = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 2))
    model = quantized(nn.ModuleDict({"encoder": model_of("llama").model, "regressor": head}))
    assert len(quantized_names(model)) == 14 and not quantized_names(head)
    assert len(quantized_names(quantized(model))) == 14
    assert len(quantized_names(quantized(model, skip=()))) == 16

    plain = nn.ModuleDict({"body": nn.Sequential(nn.Linear(8, 8)), "out": nn.Linear(8, 2)})
    assert quantized_names(quantized(plain)) == {"body.0"}
    flat = nn.ModuleDict({"body": nn.Linear(8, 8), "head": nn.Linear(8, 2)})
    assert quantized_names(quantized(flat)) == {"body"}


def test_layers_that_the_checkpoint_lacked_are_left(tmp_path):
    model_of("gpt2").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, add_cross_attention=True)
    names = quantized_names(quantized(model))
    assert len(names) == 8 and not any("crossattention" in name for name in names)


@pytest.mark.parametrize("skip", [None, ()])
def test_layers_that_were_unfrozen_before_keep_training(skip):
    model = model_of("llama").requires_grad_(False)
    model.model.layers[1].requires_grad_(True)
    quantized(model, skip=skip)
    assert len(quantized_names(model.model.layers[0])) == 7
    assert len(changed_by_a_step(model, **batch_of())) == 9  # 7 matrices and 2 norms


def test_freezing_only_the_embeddings_and_head_leaves_no_block_out():
    model = model_of("llama")
    model.lm_head.requires_grad_(False)
    model.model.embed_tokens.requires_grad_(False)
    assert len(quantized_names(quantized(model))) == 14


def unfreeze_each(module):
    for parameter in module.parameters():
        parameter.requires_grad = True


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, layer: model.requires_grad_(True),
        lambda model, layer: model.model.layers[1].requires_grad_(),
        lambda model, layer: nn.Sequential(model).requires_grad_(),
        lambda model, layer: layer.requires_grad_(True),
        lambda model, layer: layer.weight.requires_grad_(True),
        lambda model, layer: setattr(layer.weight, "requires_grad", True),
        lambda model, layer: unfreeze_each(layer),
        lambda model, layer: torch.optim.SGD(layer.parameters(), lr=0.1),
        lambda model, layer: dsops.optim.AdamW([{"params": layer.parameters()}]),
        lambda model, layer: peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["up_proj"])
        ),
        lambda model, layer: peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"])
        ),
    ],
)
def test_asking_to_train_a_quantized_weight_is_refused(ask):
    model = pickle.loads(pickle.dumps(quantized(model_of("qwen2"))))
    with pytest.raises(RuntimeError, match=FROZEN):
        ask(model, model.model.layers[1].self_attn.q_proj)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_loop_that_unfreezes_a_block_is_refused_at_the_next_forward(family):
    model = quantized(model_of(family)).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = ".1." in name
    with torch.no_grad():
        model(**batch_of())
    with pytest.raises(RuntimeError, match=rf"\.1\..*{FROZEN}"):
        model(**batch_of())

    for name, parameter in model.named_parameters():  # the norms of every block
        parameter.requires_grad = "norm" in name or "ln_" in name
    assert len(changed_by_a_step(model, **batch_of())) >= 5


def test_freezing_and_training_the_rest_are_allowed():
    model = quantized(model_of("qwen2"))
    layer = model.model.layers[0].self_attn.q_proj
    assert model.requires_grad_(False) is model
    layer.requires_grad_(False)
    layer.bias.requires_grad_(True)
    model.model.norm.requires_grad_(True)
    expected = {"model.layers.0.self_attn.q_proj.bias", "model.norm.weight"}
    assert changed_by_a_step(model, **batch_of()) == expected


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_an_optimizer_from_before_refuses_to_step(has_scheduler):
    model = model_of("llama")
    optimizer = torch.optim.AdamW(model.parameters())
    if has_scheduler:
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    only_head = torch.optim.AdamW(model.lm_head.parameters())
    quantized(model)(**batch_of()).loss.backward()
    only_head.step()
    with pytest.raises(RuntimeError, match=f"q_proj.*{FROZEN}"):
        optimizer.step()


@pytest.mark.parametrize("quantize_first", [True, False])
def test_peft_trains_a_classifiers_head(quantize_first):
    model = quantized(task_model("llama")) if quantize_first else task_model("llama")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    if not quantize_first:
        quantized(model)
    assert len(quantized_names(model)) == 14
    batch = {"input_ids": batch_of()["input_ids"][:1], "labels": torch.tensor([2])}
    changed = changed_by_a_step(model, **batch)
    assert "base_model.model.score.modules_to_save.default.weight" in changed
