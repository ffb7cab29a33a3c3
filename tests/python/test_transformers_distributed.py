"""A patched model under DDP and FSDP2 in two processes, against a stock one in one process."""

import copy

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import epifuse
from epifuse.transformers import logprobs, patch
from ranks import RANKS
from tiny_models import VOCABULARY, assert_as_exact, batch, in_f64, step_operators, tiny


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
        gradients = torch.cat([whole(each.grad).flatten() for each in model.parameters()])
        results = {"loss": losses.detach(), "gradients": gradients}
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
