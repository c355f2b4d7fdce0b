"""A patched model's logits act as the unpatched model's, and cost nothing unless they are read."""

import copy
import gc
import io
import weakref

import pytest
import torch
import transformers
from families import assert_same, batch_of, model_of, pair, results

import dsops
from dsops._patch import deferred

SCALED = {
    "llama": {},
    "gemma2": {},  # a soft cap
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.3},
    "phi": {},  # a bias
    "xglm": {"dropout": 0.0, "attention_dropout": 0.0, "ffn_dim": 96},  # passes pad_token_id
}


@pytest.fixture
def computed(monkeypatch):
    """The deferred logits and gradients that were computed after all."""
    formulas, real_compute = [], deferred.Formula.compute

    def recording_compute(formula):
        formulas.append(formula)
        return real_compute(formula)

    monkeypatch.setattr(deferred.Formula, "compute", recording_compute)
    return formulas


def fused_step(model):
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def replace_data(model):
    model.lm_head.weight.data = torch.zeros_like(model.lm_head.weight)


UPDATES = {
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 1.0).step(),
    "fused AdamW": fused_step,
    "dsops's AdamW": lambda model: dsops.optim.AdamW(model.parameters(), lr=0.1).step(),
    "data in place": lambda model: [p.data.mul_(2) for p in model.parameters()],
    "other data": replace_data,
    "another dtype": lambda model: model.half(),
}


@pytest.mark.parametrize("is_held_out", [False, True], ids=["trained on", "held out"])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_logits_are_those_of_the_forward_pass(update, is_held_out, device, computed):
    logits = []
    for model in pair("phi", device):
        output = model(**batch_of(device), output_hidden_states=True)
        (model(**batch_of(device, 30)) if is_held_out else output).loss.backward()
        update(model)
        output.hidden_states[-1].data.zero_()
        logits.append(output.logits)
    assert not computed
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def retained(output):
    output.logits.retain_grad()
    output.loss.backward()
    return [output.logits.grad]


def with_hook(hook):
    def run(output):
        output.logits.register_hook(hook)
        output.loss.backward()
        return []

    return run


def kept_by_a_hook(output):
    gradients = []
    output.logits.register_hook(gradients.append)
    (3 * output.loss).backward()
    return gradients


def with_node_hook(output):
    output.logits.grad_fn.register_prehook(lambda gradients: (gradients[0] / 4,))
    output.loss.backward()
    return []


def asked_for(output):
    return [*torch.autograd.grad(output.loss, output.logits, retain_graph=True), *retained(output)]


def twice(output):
    output.loss.backward(retain_graph=True)
    (output.loss * 2).backward()
    return []


def with_a_graph(output):
    hidden = output.hidden_states[-1]
    return [*torch.autograd.grad(output.loss, hidden, create_graph=True), *retained(output)]


def batched(output):
    factors, hidden = output.loss.new_tensor([1.0, 2.0]), output.hidden_states[-1]
    options = {"is_grads_batched": True, "retain_graph": True}
    return [*torch.autograd.grad(output.loss, hidden, factors, **options), *retained(output)]


BACKWARDS = {
    "retain_grad": retained,
    "a hook that scales": with_hook(lambda gradient: gradient * 2),
    "a hook that clamps": with_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3)),
    "a hook in place": with_hook(lambda gradient: gradient.neg_()),
    "a hook that keeps": kept_by_a_hook,
    "a hook on the node": with_node_hook,
    "autograd.grad": asked_for,
    "twice": twice,
    "create_graph": with_a_graph,
    "batched": batched,
}


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("backward", BACKWARDS.values(), ids=BACKWARDS)
def test_the_gradient_goes_through_the_logits(backward, family, device):
    gradients = []
    for model in pair(family, device, num_hidden_layers=1):
        seen = backward(model(**batch_of(device), output_hidden_states=True))
        gradients.append([*seen, model.lm_head.weight.grad, model.model.norm.weight.grad])
        fused_step(model)
    assert_same(*gradients)


def test_a_second_derivative_of_the_loss_is_refused():
    model, _ = pair("llama")
    loss, weight = model(**batch_of()).loss, model.lm_head.weight
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("family", SCALED)
def test_a_loss_that_is_reported_as_fused_is_fused(family, dtype, device, computed):
    model, twin = pair(family, device, dtype, **SCALED[family])
    assert dsops.patch(model).replaced[""] == "linear_cross_entropy"
    output = model(**batch_of(device))
    output.logits.float().register_hook(lambda gradient: None)  # as accelerate and FSDP do
    output.logits.register_hook(lambda gradient: None)
    output.loss.backward()
    assert not computed
    tolerance = 2e-4 if dtype is torch.float32 else 0.08
    assert_same(*(results(m, batch_of(device)) for m in (model, twin)), tolerance=tolerance)


def test_a_model_that_reads_its_logits_is_not_reported_as_fused():
    class Clamped(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = self.lm_head(self.model(input_ids)[0]).clamp(max=30)
            return self.loss_function(logits, labels, self.config.vocab_size)

    class Regularized(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = self.lm_head(self.model(input_ids)[0])
            return self.loss_function(logits, labels, self.config.vocab_size) + logits.std()

    for kind in (Clamped, Regularized):
        report = dsops.patch(kind(model_of("llama").config))
        assert report.replaced[""] == "cross_entropy" and "lm_head" not in report.replaced


def test_the_report_follows_the_output_layer():
    model, _ = pair("llama")
    hook = model.lm_head.register_forward_hook(lambda *_: None)
    assert dsops.patch(model).replaced[""] == "cross_entropy"
    hook.remove()
    assert dsops.patch(model).replaced[""] == "linear_cross_entropy"
    model.forward = torch.autocast("cpu")(model.forward)
    assert dsops.patch(model).replaced[""] == "linear_cross_entropy"
    model.lm_head = torch.nn.Sequential(model.lm_head)
    assert dsops.patch(model).replaced[""] == "cross_entropy"


def test_a_kept_loss_does_not_keep_the_copy_of_the_weight():
    model, _ = pair("gemma2")
    output = model(**batch_of())
    weight_copy = weakref.ref(deferred.formula_of(output.logits).source.tensors[1])
    loss = output.loss
    loss.backward()
    del output
    gc.collect()
    assert weight_copy() is None


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_trainer_never_computes_the_logits(family, tmp_path, computed):
    rows = [{"input_ids": row, "labels": row} for row in batch_of(length=40)["input_ids"]] * 4
    weights = []
    for model in pair(family):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            bf16=True,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        before = model.lm_head.weight.detach().clone()
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        weights.append([model.lm_head.weight.detach() - before])
    assert not computed
    assert_same(*weights, tolerance=0.08)


class Square(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)
    backward = staticmethod(lambda ctx, dy: 2 * dy * ctx.saved_tensors[0])


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def changed_after_a_step_is_deferred(logits):
    half = logits / 2
    logits[0] = 1
    return half + logits.detach()


def with_other_data(logits):
    logits.data = logits.data.flip(-1)
    return logits.sin()


def changed_through_data(logits):
    logits.data.mul_(2)
    return logits.sin()


READERS = {
    "reshaped in place": lambda z: z.transpose_(0, 1).unsqueeze_(0)[0, 1:].reshape(-1).sin(),
    "other data": with_other_data,
    "through data": changed_through_data,
    "compiled": lambda z: torch.compile(lambda t: t.sin(), backend="aot_eager")(z),
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "a slice": lambda z: z[:, :-1].reshape(-1, 211).log_softmax(-1),
    "a Function": Square.apply,
    "an op of dsops": dsops.softmax,
    "cat": lambda z: torch.cat([z, z * 2]),
    "in place": lambda z: z.div_(3).sin(),
    "in place, later": changed_after_a_step_is_deferred,
    "numpy": lambda z: torch.tensor(z.detach().cpu().numpy()),
    "tolist": lambda z: torch.tensor(z.tolist()),
    "torch.save": lambda z: saved_and_loaded(z.detach()),
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "repr": lambda z: torch.tensor(float(repr(z).startswith("tensor([[["))),
}


@pytest.mark.parametrize("length", [8, 24], ids=["computed at once", "deferred"])
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_logits_are_a_tensor_with_a_gradient(reader, length):
    outcomes = []
    for model in pair("llama"):
        output = model(**batch_of(length=length))
        read = reader(output.logits)
        (output.loss + read.square().mean()).backward()
        outcomes.append((read, model.lm_head.weight.grad, model.model.norm.weight.grad))
    assert_same(*outcomes)
