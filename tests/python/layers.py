"""Norms, RoPE, the blocks and experts in plain PyTorch, with the arguments of epifuse's."""

import math

import torch
from torch.nn import functional

from epifuse import Projection


def normed(x, layer):
    if layer is None:
        return x
    x = x - x.mean(-1, True) if layer.centered else x
    y = x / (x.square().mean(-1, True) + layer.epsilon).sqrt()
    y = y if layer.weight is None else y * (layer.weight + layer.unit_offset)
    return y if layer.bias is None else y + layer.bias


def rotated(x, cos, sin, interleaved=False, norm=None):
    x = normed(x, norm)
    if cos is None:
        return x
    part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        partners = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        first, second = part.chunk(2, -1)
        partners = torch.cat([-second, first], -1)
    return torch.cat([part * cos + partners * sin, rest], -1)


def projected(x, layer):
    y = functional.linear(x, layer.weight, layer.bias)
    return (
        y if layer.lora_a is None else y + layer.lora_scale * (x @ layer.lora_a.T @ layer.lora_b.T)
    )


def framed(x, branch, norm_before=None, norm_branch=None, norm_after=None, branch_scale=1):
    return normed(
        x + branch_scale * normed(branch(normed(x, norm_before)), norm_branch), norm_after
    )


def mlp_block(x, up, down, *, gate=None, joined=False, activation="silu", **frame):
    def branch(n):
        activate, z = getattr(functional, activation), projected(n, up)
        if not (gate or joined):
            return projected(activate(z), down)
        gates, values = z.chunk(2, -1) if joined else (projected(n, gate), z)
        return projected(activate(gates) * values, down)

    return framed(x, branch, **frame)


def attention_block(x, qkv, output, *, head_dim, return_kv=False, **keywords):
    option = keywords.pop
    tables = [
        each if each is None else each.unsqueeze(-3)
        for each in (option("cos", None), option("sin", None))
    ]
    norms, interleaved = (
        (option("q_norm", None), option("k_norm", None)),
        option("interleaved", False),
    )
    seen = option("mask", torch.ones(x.shape[1], x.shape[1], dtype=torch.bool))
    seen = seen.tril() if option("is_causal", False) else seen
    scale, softcap = option("scale", head_dim**-0.5), option("softcap", None)
    bias, sinks, kv = option("bias", 0), option("sinks", None), []

    def branch(n):
        if isinstance(qkv, Projection):
            queries = output.weight.shape[1]
            keys = (len(qkv.weight) - queries) // 2
            parts = projected(n, qkv).split([queries, keys, keys], -1)
        else:
            parts = [projected(n, each) for each in qkv]
        q, k, v = (each.unflatten(-1, (-1, head_dim)).transpose(1, 2) for each in parts)
        q, k = (
            rotated(q, *tables, interleaved, norms[0]),
            rotated(k, *tables, interleaved, norms[1]),
        )
        kv.extend((k, v))
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in kv)
        scores = scale * (q @ k.mT)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = (scores + bias).masked_fill(~seen, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        y = scores.softmax(-1)[..., : k.shape[2]] @ v
        return projected(y.transpose(1, 2).flatten(2), output)

    y = framed(x, branch, **keywords)
    return (y, *kv) if return_kv else y


def experts(x, indices, weights, gate_weight, value_weight, down_weight, **keywords):
    option = keywords.get
    activate, limit = getattr(functional, option("activation", "silu")), option("limit") or math.inf
    scale, offset = option("gate_scale", 1), option("value_offset", 0)

    def project(rows, weight, bias, expert):
        return functional.linear(rows, weight[expert], None if bias is None else bias[expert])

    def mlp(rows, expert):
        gate, value = project(rows, gate_weight, option("gate_bias"), expert), None
        if value_weight is not None:
            value = project(rows, value_weight, option("value_bias"), expert)
        elif option("joining") == "halves":
            gate, value = gate.chunk(2, -1)
        elif option("joining") == "interleaved":
            gate, value = gate[:, ::2], gate[:, 1::2]
        hidden = activate(scale * gate.clamp(max=limit)) / scale
        hidden = hidden if value is None else hidden * (value.clamp(-limit, limit) + offset)
        return project(hidden, down_weight, option("down_bias"), expert)

    rows, indices, weights = (each[None].flatten(0, -2) for each in (x, indices, weights))
    y = torch.zeros_like(rows)
    for expert in range(len(gate_weight)):
        tokens, slots = torch.where(indices == expert)
        y = y.index_add(0, tokens, weights[tokens, slots, None] * mlp(rows[tokens], expert))
    return y.view(x.shape)
