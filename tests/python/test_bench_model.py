"""The benchmark of whole models, on tiny ones: its contenders do the same work, and it judges."""

from dataclasses import replace

import pytest
import torch

import epifuse
from bench.model.command import choose_workloads, judge, parse_arguments
from bench.model.contenders import build, make_step, trained_parameters
from bench.model.generation import sample_of_generation
from bench.model.turns import Result
from bench.model.workloads import WORKLOADS
from tiny_models import fresh_accelerate

pytest.importorskip("transformers")
pytest.importorskip("peft")

TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 99}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def loss_and_gradients(name, contender, device):
    changes = {"config": TINY | HEADS, "dtype": "f32", "batch": 2, "tokens": 24, "dropout": False}
    workload = replace(WORKLOADS[name], device=device, **changes)
    model = build(workload, contender)
    step = make_step(model, workload, contender)
    step()  # a second step must not add to the first
    return step(), [each.grad for each in trained_parameters(model)]


@pytest.mark.parametrize(
    ("name", "contender", "device"),
    [
        *((name, "epifuse", "cpu") for name in ("qwen3", "llama-lora", "gpt2", "bert")),
        pytest.param("qwen3-graph", "epifuse:graph", "cuda", marks=NO_GPU),
    ],
)
def test_a_contender_does_what_stock_does(name, contender, device):
    loss, gradients = loss_and_gradients(name, "stock", device)
    assert not WORKLOADS[name].lora_rank or all(each.any() for each in gradients)
    ours = loss_and_gradients(name, contender, device)
    torch.testing.assert_close(ours, (loss, gradients), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["qwen3-trl", "llama-lora-trl"])
def test_the_trainers_defaults_take_the_fused_routes(name):
    pytest.importorskip("trl")
    workload = replace(WORKLOADS[name], device="cpu", config=TINY | HEADS, batch=2, tokens=24)
    losses = {}
    for contender in workload.contenders:
        with fresh_accelerate():
            model = build(workload, contender)
            step = make_step(model, workload, contender)
            losses[contender] = [step(), step()]
            assert model.is_gradient_checkpointing
            buffers = {each.grad.untyped_storage().data_ptr() for each in trained_parameters(model)}
    assert len(buffers) < len(trained_parameters(model)) / 2  # a block's gradients share a buffer
    assert losses["epifuse"] == pytest.approx(losses["stock"], rel=0.01)


@pytest.mark.parametrize("name", ["qwen3-generate", "qwen3-generate-static", "smollm2-generate"])
def test_generating_contenders_are_compared_along_the_same_tokens(name):
    changes = {"config": TINY | HEADS, "dtype": "f32", "tokens": 9, "new_tokens": 5}
    workload = replace(WORKLOADS[name], device="cpu", **changes)
    stock, ours = (build(workload, contender) for contender in workload.contenders)
    with epifuse.trace() as calls:
        last = make_step(ours, workload, "epifuse")()
    assert sum(call.operator == "attention_block" for call in calls) == 5
    assert last == make_step(stock, workload, "stock")()

    loss, logits = sample_of_generation(stock, workload)
    assert logits.shape == (5 * 99,)
    torch.testing.assert_close(sample_of_generation(ours, workload), (loss, logits))
    ours.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert abs(sample_of_generation(ours, workload)[1] - logits).mean() > 0.1 * abs(logits).mean()


def test_the_first_generate_has_a_mark_of_its_own():
    results = {"stock": Result(2.0, 1, 0, 0, 30.0), "epifuse": Result(1.0, 1, 0, 0, 2.5)}
    assert list(judge(WORKLOADS["qwen3-generate-static"], results)) == [
        "epifuse: 2.00 over stock; 1.8: met",
        "epifuse: 2.5 s for the first call; 2.0: MISSED",
    ]


def test_marks_are_over_the_best_peer_and_name_those_that_are_missing():
    times = {"stock": 3.0, "stock:layers": 1.2, "epifuse": 1.0, "epifuse:layers": 1.25}
    results = {name: Result(seconds, 100, 0, 0) for name, seconds in times.items()}
    assert list(judge(WORKLOADS["qwen3"], results)) == [
        "epifuse: 1.20 over stock:layers, without liger; 1.17: met",
        "epifuse: memory not judged without liger",
        "epifuse:layers: 0.80 over the faster of its parts; 1.0: MISSED",
    ]
    results["liger"] = Result(1.1, 80, 0, 0)
    assert list(judge(WORKLOADS["qwen3"], results))[:2] == [
        "epifuse: 1.10 over liger; 1.17: MISSED",
        "epifuse: 125% of liger's memory; 100%: MISSED",
    ]


@pytest.mark.parametrize(("batch", "mark"), [("2", 1.2), ("3", None)])
def test_a_changed_workload_has_no_mark(batch, mark):
    arguments = parse_arguments(["--device", "cpu", "--workload", "smollm2", "--batch", batch])
    assert [each.mark for _, each in choose_workloads(arguments)] == [mark]
