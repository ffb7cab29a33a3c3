"""A patched model divided among two processes, against a stock one in one process."""

import contextlib
import copy
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed.nn.functional
import transformers
from accelerate.big_modeling import _attach_context_parallel_hooks
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, parallel
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import epifuse
from epifuse.transformers import logprobs, patch, unpatch
from ranks import RANKS
from tiny_models import (
    VOCABULARY,
    assert_as_exact,
    batch,
    computes_logits,
    gradients,
    in_f64,
    patched,
    step,
    step_operators,
    tiny,
)


def batch_of(rank, device):
    inputs = batch(("both", "packed")[rank], device)
    for name in "input_ids", "labels":
        inputs[name] = ((inputs[name] + 7 * rank) % VOCABULARY).where(inputs[name] >= 0, -100)
    return inputs


def by_labels(model, inputs):
    return model(**inputs).loss


def by_logprobs(model, inputs):
    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    chosen, entropy = logprobs(model, return_entropy=True, **inputs)
    return -(chosen + 0.1 * entropy).mean()


def by_logits(model, inputs):
    """What by_logprobs computes, by a stock model alone."""
    inputs = dict(inputs)
    counted = inputs.pop("labels")[:, 1:] >= 0
    every = model(**inputs).logits[:, :-1].float().log_softmax(-1)
    chosen = every.gather(-1, inputs["input_ids"][:, 1:, None])[..., 0]
    return -((chosen - 0.1 * (every.exp() * every).sum(-1)) * counted).mean()


def whole(gradient):
    """By a sum, since full_tensor() crashes gloo on CUDA."""
    if not isinstance(gradient, DTensor):
        return gradient
    total = gradient.to_local().new_zeros(gradient.shape)
    total.chunk(RANKS)[distributed.get_rank()].copy_(gradient.to_local())
    distributed.all_reduce(total)
    return total


def train(model, loss_of, batches):
    """The second step's losses and gradients, which also show whether the first was applied."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        losses = torch.stack([loss_of(model, inputs) for inputs in batches])
        losses.mean().backward()
        found = torch.cat([whole(each.grad).flatten() for each in model.parameters()])
        results = {"loss": losses.detach(), "gradients": found}
        optimizer.step()
    return results


def sharded(model, group=lambda model: None, **settings):
    """Each layer is a group of FSDP's, and so are the modules that `group` names."""
    settings["mesh"] = init_device_mesh(model.device.type, (distributed.get_world_size(),))
    layers = model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers
    for modules in *layers, *filter(None, [group(model)]), model:
        fully_shard(modules, **settings)
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp-unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "ddp-static": lambda model: DistributedDataParallel(model, static_graph=True),
    "ddp-compiled": lambda model: DistributedDataParallel(
        torch.compile(model, backend="eager"), find_unused_parameters=True
    ),
    "fsdp": sharded,
    "fsdp-checkpoints": lambda model: sharded(checkpointed(model), reshard_after_forward=True),
    "fsdp-head": lambda model: sharded(model, lambda model: model.lm_head),
    "fsdp-norm-and-head": lambda model: sharded(model, lambda m: [m.model.norm, m.lm_head]),
    "fsdp-tied-pair": lambda model: sharded(model, lambda m: [m.model.embed_tokens, m.lm_head]),
    "fsdp-bf16": lambda model: sharded(
        model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    ),
}


def _compare(device, family, wrapper, order, way):
    stock, rank = tiny(family, device), distributed.get_rank()
    ours = copy.deepcopy(stock)
    if order == "patch-first":
        patch(ours)
    ours = WRAPPERS[wrapper](ours)
    if order == "wrap-first":
        patch(ours)

    batches = [batch_of(each, device) for each in range(RANKS)]
    with epifuse.trace() as calls:
        results = train(ours, by_labels if way == "labels" else by_logprobs, [batches[rank]])
    assert {call.operator for call in calls} == step_operators(family, device)

    def in_one_process(model):
        results = train(model, by_labels if way == "labels" else by_logits, batches)
        return {**results, "loss": results["loss"][rank : rank + 1]}

    exact = in_f64(in_one_process, stock)
    if wrapper == "fsdp-bf16":
        stock.bfloat16()
    assert_as_exact(results, in_one_process(stock), exact, stock.dtype)


# The weights of qwen3, gemma2 and gpt2 are tied.
@pytest.mark.parametrize(
    ("family", "wrapper", "order", "way"),
    [
        ("llama", "ddp", "patch-first", "labels"),
        ("qwen3", "ddp", "wrap-first", "labels"),
        ("gpt2", "ddp", "patch-first", "logprobs"),
        ("llama", "ddp-unused", "patch-first", "logprobs"),
        ("llama", "ddp-static", "patch-first", "logprobs"),
        ("llama", "fsdp", "patch-first", "labels"),
        ("qwen3", "fsdp", "wrap-first", "labels"),
        ("gpt2", "fsdp", "patch-first", "labels"),
        ("gemma2", "fsdp", "patch-first", "logprobs"),
        ("qwen3", "fsdp-checkpoints", "patch-first", "labels"),
        ("llama", "fsdp-head", "patch-first", "logprobs"),
        ("llama", "fsdp-head", "wrap-first", "labels"),
        ("llama", "fsdp-norm-and-head", "patch-first", "labels"),
        ("llama", "fsdp-norm-and-head", "wrap-first", "logprobs"),
        ("qwen3", "fsdp-tied-pair", "patch-first", "labels"),
        ("qwen3", "fsdp-bf16", "patch-first", "labels"),
    ],
)
def test_two_steps(ranks, device, family, wrapper, order, way):
    ranks(_compare, device, family, wrapper, order, way)


def _read_logits(wrapper, when):
    stock, inputs = tiny("llama"), batch("plain")
    ours = WRAPPERS[wrapper](patched(stock))
    results = []
    for model in ours, stock:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        output = model(**inputs)
        (output.logits.sin().mean() if when == "for the loss" else output.loss).backward()
        found = torch.cat([whole(each.grad).flatten() for each in model.parameters()])
        optimizer.step()
        results.append((output.logits, found))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    assert not computes_logits(lambda: ours(**inputs).loss.backward())
    unpatch(ours)
    with epifuse.trace() as calls:
        ours(**inputs).loss.backward()
    assert not calls


@pytest.mark.parametrize("when", ["for the loss", "after the step"])
@pytest.mark.parametrize(
    "wrapper", ["ddp", "ddp-unused", "ddp-static", "ddp-compiled", "fsdp-checkpoints", "fsdp-head"]
)
def test_logits_outlast_sharding(ranks, wrapper, when):
    ranks(_read_logits, wrapper, when)


def _by_pytorch(model, mesh):
    plan = {"lm_head": parallel.ColwiseParallel(output_layouts=Replicate())}
    for name in (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    ):
        plan[f"model.layers.*.{name}"] = parallel.ColwiseParallel()
    for name in "self_attn.o_proj", "mlp.down_proj":
        plan[f"model.layers.*.{name}"] = parallel.RowwiseParallel()
    return parallel.parallelize_module(model, mesh, plan)


def _tensor_parallel(way):
    stock, mesh = (
        tiny("qwen2", vocab_size=98),
        init_device_mesh("cpu", (RANKS,), mesh_dim_names=("tp",)),
    )
    if way == "patch-first":
        ours = _by_pytorch(patched(stock), mesh)
    elif way == "divide-first":
        patch(ours := _by_pytorch(copy.deepcopy(stock), mesh))
    else:
        with tempfile.TemporaryDirectory() as folder:
            stock.config.save_pretrained(folder)
            torch.save(stock.state_dict(), f"{folder}/pytorch_model.bin")
            config = transformers.distributed.DistributedConfig(tp_size=RANKS)
            ours = type(stock).from_pretrained(folder, distributed_config=config).train()
        assert "only the gate" in patch(ours).patched["mlp"]
    assert isinstance(ours.model.layers[0].mlp.up_proj.weight, DTensor)

    inputs = batch("both")
    with epifuse.trace() as calls:
        loss = ours(**inputs).loss
        loss.backward()
    found = [each.grad for each in ours.parameters()]
    found = [each.full_tensor() if isinstance(each, DTensor) else each for each in found]
    results = {"loss": loss.detach(), "gradients": torch.cat([each.flatten() for each in found])}
    assert {call.operator for call in calls} >= {"attention_backward", "glu_backward"}
    torch.testing.assert_close(results, step(inputs)(stock))


@pytest.mark.parametrize("way", ["patch-first", "divide-first", "transformers"])
def test_tensor_parallelism(ranks, way):
    if way == "transformers" and torch.cuda.is_available():
        pytest.skip("transformers would give each rank a GPU of its own")
    ranks(_tensor_parallel, way)


@contextlib.contextmanager
def _attending_across_ranks():
    """PyTorch's context parallelism replaces this function too, but has kernels only for GPUs."""
    stock = functional.scaled_dot_product_attention

    def across(q, k, v, attn_mask, is_causal, **keywords):
        assert attn_mask is None
        assert is_causal
        before = distributed.get_rank() * q.shape[2]
        around = (0, 0, before, (RANKS - 1) * q.shape[2] - before)
        k, v = distributed.nn.functional.all_reduce(functional.pad(torch.stack([k, v]), around))
        seen = torch.ones(q.shape[2], k.shape[2]).tril(before).bool()
        return stock(q, k, v, seen, **keywords)

    with mock.patch.object(functional, "scaled_dot_product_attention", across):
        yield


def _context_parallel(order):
    stock, tokens = tiny("llama"), batch("plain", length=20)["input_ids"]
    ours = patched(stock) if order == "patch-first" else copy.deepcopy(stock)
    _attach_context_parallel_hooks(ours)
    if order == "hooks-first":
        patch(ours)
    inputs = {
        "input_ids": tokens,
        "labels": tokens,
        "shift_labels": functional.pad(tokens[:, 1:], (0, 1), value=-100),
        "position_ids": torch.arange(20).expand(3, -1),
    }
    rank = distributed.get_rank()
    piece = {name: each.chunk(RANKS, 1)[rank].contiguous() for name, each in inputs.items()}
    with _attending_across_ranks(), epifuse.trace() as calls:
        loss = ours(**piece, num_items_in_batch=3 * 19, use_cache=False).loss
        loss.backward()
    results = {"loss": loss.detach(), "gradients": gradients(ours)}
    for each in results.values():
        distributed.all_reduce(each)
    assert {call.operator for call in calls} == step_operators("llama", "cpu", sdpa=True)
    torch.testing.assert_close(results, step(inputs)(stock))


@pytest.mark.parametrize("order", ["patch-first", "hooks-first"])
def test_context_parallelism(ranks, order):
    ranks(_context_parallel, order)
