"""The logits of a call with labels: stock's for whoever uses them, and never computed otherwise."""

import copy
import gc
import pickle
import weakref

import accelerate
import pytest
import torch
import transformers
from torch.nn import functional

import epifuse
from tiny_models import batch, computes_logits, gradients, patched, tiny

close = lambda found, expected: torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-4)  # noqa: E731


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
def test_they_are_there(training, compiled, device):
    stock, inputs = (
        tiny("gemma2", device, torch.float32, num_hidden_layers=1).train(training),
        batch("plain", device),
    )
    ours, expected = patched(stock), stock(**inputs)
    if compiled:
        torch.compiler.reset()
        ours.compile(backend="aot_eager", fullgraph=True)
    with epifuse.trace() as calls:
        output = ours(**inputs)
    assert calls[-1].operator == "linear_cross_entropy"
    assert type(output) is type(expected)
    assert output[1] is output.logits is output["logits"]
    for each, model in (output, ours), (expected, stock):
        (each.loss + each.logits.sin().mean()).backward()
        each.gradients = gradients(model)
    close(
        (output.loss, output.logits, output.gradients),
        (expected.loss, expected.logits, expected.gradients),
    )


def test_tuples_keep_their_places():
    stock, inputs = (
        tiny("gpt2"),
        {**batch("plain"), "return_dict": False, "output_hidden_states": True},
    )
    loss, logits, hidden_states = stock(**inputs)
    close(patched(stock)(**inputs), (loss, logits, hidden_states))
    close(patched(stock)(**inputs, skip_logits=True), (loss, None, hidden_states))


@pytest.mark.parametrize("training", [True, False])
def test_skip_logits(training):
    model, inputs = patched(tiny("llama")).train(training), batch("plain")
    assert model(**inputs, skip_logits=True).logits is None
    assert type(model(**inputs, skip_logits=False).logits) is torch.Tensor
    assert type(model(inputs["input_ids"]).logits) is torch.Tensor


@pytest.mark.parametrize("training", [True, False])
def test_they_cost_nothing_unused(training):
    def run(model):
        with torch.autocast("cpu"):
            output = model.train(training)(**batch("plain"))
        output = accelerate.utils.convert_to_fp32(output)
        logits = output.logits
        assert (logits.shape, logits.dtype, logits.requires_grad) == (
            (3, 19, 97),
            torch.float32,
            True,
        )
        output.loss.backward()
        torch.optim.SGD(model.parameters()).step()

    stock = tiny("gemma2")
    assert not computes_logits(lambda: run(patched(stock)))
    assert computes_logits(lambda: run(stock))


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        return step(x)

    @staticmethod
    def backward(ctx, dy):
        return -dy, None


def _in_place(logits):
    before = logits.double()
    logits[..., 3] = 0
    logits /= 2
    return logits + before


def _first_without_gradients(logits):
    with torch.inference_mode():
        logits.argmax(-1)
    return logits


@pytest.mark.parametrize(
    "use",
    [
        _Doubled.apply,
        lambda logits: _Reversed.apply(logits, torch.Tensor.float) + 2 * logits,
        lambda logits: _Reversed.apply(logits, torch.Tensor.double),
        lambda logits: _Reversed.apply(logits, torch.Tensor.clone),
        _in_place,
        _first_without_gradients,
        lambda logits: torch.cat([logits, logits]),
        lambda logits: functional.cross_entropy(logits.view(-1, 97), torch.arange(57)),
        lambda logits: torch.compile(torch.sin, backend="eager")(logits),
        lambda logits: torch.as_tensor(logits, dtype=torch.float64),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.from_numpy(logits.detach().numpy()),
        lambda logits: pickle.loads(pickle.dumps(logits)).detach(),
        lambda logits: epifuse.torch.log_softmax(logits, -1),
    ],
)
def test_any_use(use):
    stock, results = tiny("gemma2"), []
    for model in patched(stock), stock:
        output = model(**batch("plain"))
        result = use(output.logits)
        (output.loss + result.sin().mean()).backward()
        results.append((result, gradients(model)))
    close(*results)


def test_a_function_refuses_compiled_logits_rather_than_lose_their_gradient():
    torch.compiler.reset()
    model = torch.compile(patched(tiny("llama", num_hidden_layers=1)), backend="eager")
    logits = model(**batch("plain")).logits
    with pytest.raises(RuntimeError, match=r"pass logits.clone\(\)"):
        _Doubled.apply(logits)
    assert _Doubled.apply(logits.clone()).requires_grad
    with pytest.raises(RuntimeError, match=r"pass logits.clone\(\)"):
        _Doubled.apply(logits)


@pytest.mark.parametrize("way", ["retain_grad", "hook"])
def test_their_gradient_can_be_watched(way):
    stock, results = tiny("gemma2"), []
    for model in patched(stock), stock:
        output = model(**batch("right"))
        if way == "hook":
            output.logits.register_hook(torch.sin)
        else:
            output.logits.retain_grad()
        (3 * output.loss).backward()
        results.append((gradients(model), None if way == "hook" else output.logits.grad))
    close(*results)


def test_a_watched_gradient_includes_that_of_a_conversion():
    stock, found = tiny("gemma2"), []
    for model in patched(stock), stock:
        logits = model(**batch("plain")).logits
        logits.retain_grad()
        logits.double().sin().sum().backward()
        found.append(logits.grad)
    close(*found)


def _write_under_a_view(model, logits):
    view = logits[:, 1:]
    logits[..., 0] = 5.0
    return view


def _write_through_a_view(model, logits):
    logits[:, :4].mul_(3)
    return logits[:, 1:]


def _write_after_a_copy(model, logits):
    copy = logits[:, 1:].contiguous()
    logits[..., 0] = 5.0
    return copy


@pytest.mark.parametrize(
    "between", [_write_under_a_view, _write_through_a_view, _write_after_a_copy]
)
def test_a_forward_may_do_anything_before_its_loss(between):
    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, use_cache):
            logits = between(self, self.lm_head(self.model(input_ids)[0]))
            return functional.cross_entropy(logits.reshape(-1, 97), labels[:, 1:].flatten())

    stock, results = tiny("llama"), []
    stock.__class__ = Own
    for model in patched(stock), stock:
        (loss := model(**batch("plain"))).backward()
        results.append((loss, gradients(model)))
    close(*results)


def test_a_forward_that_tests_the_class_of_its_head_is_left_alone():
    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            scale = 2 if isinstance(self.lm_head, torch.nn.Linear) else 1
            return self.loss_function(scale * self.lm_head(self.model(input_ids)[0]), labels, 97)

    model = tiny("llama")
    model.__class__ = Own
    assert "tests classes" in epifuse.transformers.patch(model).left_alone["loss"]


def _by_hand(model):
    for parameter in model.parameters():
        parameter.data -= 0.1


@pytest.fixture
def large_head(monkeypatch):
    """A small weight would be copied in any case."""
    monkeypatch.setattr(epifuse.transformers._head, "_SMALL_COPY", 0)


@pytest.mark.usefixtures("large_head")
@pytest.mark.parametrize(
    ("training", "change"),
    [
        (True, lambda model: torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()),
        (True, lambda model: model.half()),
        (
            True,
            lambda model: model.load_state_dict(tiny("llama", initializer_range=1.0).state_dict()),
        ),
        (False, _by_hand),
    ],
)
def test_they_are_those_of_the_weights_at_the_call(training, change):
    stock = tiny("llama").train(training)
    outputs = [(ours := patched(stock))(**batch(form, length=22)) for form in ("plain", "left")]
    outputs[0].loss.backward()
    change(ours)
    close(
        [each.logits for each in outputs],
        [stock(**batch(form, length=22)).logits for form in ("plain", "left")],
    )


@pytest.mark.usefixtures("large_head")
def test_a_weight_changed_behind_their_back_is_an_error():
    model = patched(tiny("llama"))
    output = model(**batch("plain"))
    output.loss.backward()
    _by_hand(model)
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        output.logits.sum()


def test_under_autocast_and_inference_mode():
    stock = tiny("gemma2").eval()
    ours = copy.deepcopy(stock)
    epifuse.transformers.patch(ours, attention=False, mlp=False)
    with torch.inference_mode(), torch.autocast("cpu"):
        found, expected = (model(**batch("plain")).logits for model in (ours, stock))
    assert torch.equal(found, expected)


@pytest.mark.usefixtures("large_head")
def test_nothing_outlives_the_output():
    model = patched(tiny("gemma2"))
    gc.disable()
    try:
        output = model(**batch("plain"))
        loss, operands = output.loss, weakref.ref(output.logits.operands)
        del output
        assert operands() is None
        loss.backward()
    finally:
        gc.enable()


@pytest.mark.usefixtures("large_head")
@pytest.mark.parametrize("row", [0, 5, -1])
def test_a_write_through_data_to_any_row_is_noticed(device, row):
    """Such a write leaves the weight's version as it is."""
    model = patched(tiny("llama", device))
    untouched, output = (model(**batch("right", device)) for _ in range(2))
    assert untouched.logits.isfinite().all()
    model.lm_head.weight.data[row] *= 2
    with pytest.raises(RuntimeError, match="changed in place"):
        output.logits.sum()
