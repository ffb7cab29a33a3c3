"""What a backward pass is given by hooks and checkpoints, and what it may overwrite."""

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import epifuse
import epifuse.torch as ef
from cases import BY_NAME, OPERATORS, check, each_case


def one_element_in(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def sixteen_elements_in(tensor):
    return tensor.new_empty(tensor.numel() + 16)[16:].view(tensor.shape).copy_(tensor)


def every_other_element(tensor):
    return tensor.new_empty((*tensor.shape, 2))[..., 0].copy_(tensor)


@each_case(*OPERATORS, "head", "logprobs")
@pytest.mark.parametrize("restore", [one_element_in, sixteen_elements_in, every_other_element])
def test_a_hook_may_restore_tensors_anywhere(device, case, restore):
    inputs = case.inputs(device, torch.bfloat16, m=40, n=72, k=16, requires_grad=True)

    def hooked(*inputs):
        with saved_tensors_hooks(torch.Tensor.detach, restore):
            return case.ours(*inputs)

    with epifuse.trace() as calls:
        check(case, inputs, hooked)
    if case is BY_NAME["head"]:
        assert calls[1].saved_size == calls[0].saved_size > 0


def after_tanh(loss_of, x):
    return loss_of(x.tanh())


def in_a_checkpoint(loss_of, x):
    return checkpoint(after_tanh, loss_of, x, use_reentrant=False)


def in_a_reentrant_checkpoint(loss_of, x):
    return checkpoint(after_tanh, loss_of, x, use_reentrant=True)


def under_hooks(loss_of, x):
    with save_on_cpu():
        return after_tanh(loss_of, x)


def saved_by_its_maker_under_hooks(loss_of, x):
    with saved_tensors_hooks(torch.Tensor.detach, lambda each: each):
        logits = x.tanh()
    return loss_of(logits.view(x.shape))


def saved_by_a_reader(loss_of, x):
    logits = x * 2
    return logits.square().mean() + loss_of(logits)


def saved_by_a_reader_under_hooks(loss_of, x):
    logits = x * 2
    with saved_tensors_hooks(lambda each: each, lambda each: each):
        penalty = logits.square().mean()
    return penalty + loss_of(logits[:, :])


def saved_by_a_later_reader(loss_of, x):
    logits = x * 2
    loss = loss_of(logits)
    with saved_tensors_hooks(lambda each: each, lambda each: each):
        return loss + (logits * loss).sin().mean()


def saved_as_a_constant(loss_of, x):
    logits = x * 2
    with save_on_cpu():
        penalty = (x * logits.detach()).mean()
    return penalty + loss_of(logits)


@pytest.mark.parametrize(
    "model",
    [
        after_tanh,
        in_a_checkpoint,
        in_a_reentrant_checkpoint,
        under_hooks,
        saved_by_its_maker_under_hooks,
        saved_by_a_reader,
        saved_by_a_reader_under_hooks,
        saved_by_a_later_reader,
        saved_as_a_constant,
    ],
)
def test_logits_that_another_node_needs_are_not_overwritten(device, model):
    target = torch.arange(6, device=device)
    x = torch.randn(6, 9, device=device)
    ours, stock = x.clone().requires_grad_(), x.clone().requires_grad_()
    model(lambda logits: ef.cross_entropy(logits, target, overwrite_logits=True), ours).backward()
    model(lambda logits: functional.cross_entropy(logits, target), stock).backward()
    torch.testing.assert_close(ours.grad, stock.grad)


def test_a_view_of_a_layers_result_is_overwritten(device):
    x, weight = BY_NAME["head"].inputs(device, torch.float32, requires_grad=True)
    logits = functional.linear(x.expand(2, -1, -1), weight)
    before, target = logits.detach().clone(), torch.arange(6, device=device) % 5
    ef.cross_entropy(logits.flatten(0, 1), target, overwrite_logits=True).backward()
    assert not torch.equal(logits, before)
