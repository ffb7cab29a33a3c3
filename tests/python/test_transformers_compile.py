"""A patched model under torch.compile."""

import functools

import pytest
import torch
import transformers

from epifuse.transformers import unpatch
from tiny_models import batch, check, forced, patched, step, step_operators, tiny

# The older names work in every supported version.
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")


@pytest.fixture
def graphs():
    """Makes room for each test's own graphs, and gives a count of them."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    return lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("family", "form"), [("gemma2", "packed"), ("gpt2", "left"), ("qwen3", "plain")]
)
def test_compiles_to_one_graph(family, form, device, graphs):
    """Without fullgraph, which would also turn on the capture of sizes that depend on data."""
    stock = tiny(family, device, num_hidden_layers=1)
    ours = patched(stock)
    ours.compile(backend="inductor" if device == "cuda" else "aot_eager")
    assert check(step(batch(form, device)), stock, ours) == step_operators(
        family, device, compiled=True
    )
    assert graphs() == 1
    assert not torch._dynamo.utils.counters["graph_break"]


def test_compiled_layers_share_a_graph_for_any_padding(device, graphs):
    stock = tiny("llama", device)
    ours = patched(stock)
    for layer in ours.model.layers:
        layer.compile(backend="eager", fullgraph=True, dynamic=True)
    for length in 19, 23:
        check(step(batch("left", device, length)), stock, ours)
    assert graphs() == 1


@pytest.mark.parametrize("change", [None, "hook inside", "hook", "checkpoint", "unpatch"])
def test_a_layer_that_is_whole_needs_no_graph(change, graphs, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    stock = tiny("llama", num_hidden_layers=1)
    ours = patched(stock)
    ours.model.layers[0].compile()
    for model in ours, stock:
        layer = model.model.layers[0]
        if change in ("hook", "hook inside"):
            hooked = layer if change == "hook" else layer.input_layernorm
            hooked.register_forward_hook(lambda _, x, y: y / 2)
    if change == "checkpoint":
        ours.gradient_checkpointing_enable()
    if change == "unpatch":
        unpatch(ours)
    used = check(step(batch("left")), stock, ours)
    assert ("mlp_block" in used) == (change in (None, "hook", "checkpoint"))
    assert (graphs() > 0) == (change is not None)


def test_compiled_decoding(device, graphs):
    stock = tiny("llama", device, num_hidden_layers=1).eval()
    settings = {"backend": "inductor"} if device == "cuda" else {"backend": "eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **settings)
    config._compile_all_devices = True
    ours = patched(stock)

    def run(model):
        compiled = {"compile_config": config, "disable_compile": False} if model is ours else {}
        return forced("left", "static", device, **compiled)(model)

    check(run, stock, ours)
    assert graphs() == 1


@pytest.mark.parametrize(
    ("family", "form"), [("gemma2", "left"), ("llama", "packed"), ("gpt2", "right")]
)
def test_compiles_with_checkpoints_for_any_length(family, form, device, graphs):
    if transformers.utils.is_kernels_available():
        pytest.skip(
            "the kernels package gives stock attention a side effect, which breaks the graph"
        )
    stock = tiny(family, device, num_hidden_layers=1)
    ours = patched(stock)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    ours.compile(backend="aot_eager", fullgraph=True)
    for length in 19, 23, 26:
        assert check(step(batch(form, device, length)), stock, ours) == step_operators(
            family, device, compiled=True
        )
    assert graphs() <= 2
