"""The shared library as another language would use it: plain structs, and no header or extension.

PyTorch is only the runtime here. It owns the memory, looks up embeddings and appends to the cache.
"""

import ctypes
import functools
from ctypes import POINTER, c_char, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import pytest
import torch

import epifuse
from cases import assert_near, hidden

DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.int32: 6}
EF_SILU = 4


def struct(*groups):
    """From pairs of a type and the names of the next fields, which have it."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


Tensor = struct(
    (c_void_p, "data"),
    (c_int32, "dtype device"),
    (c_int64, "rank"),
    (c_int64 * 16, "shape strides"),
)
Number = struct((c_double, "value"), (c_int64, "given"))
Gradient = struct((POINTER(Tensor), "tensor"), (c_int64, "add"))
Query = struct(
    (c_size_t, "size workspace_size saved_size"), (c_int32, "path"), (c_char * 244, "kernels")
)

# Each stops after the last field that is used here, as the struct of an older program would.
SIZE = (c_size_t, "size")
Exec = struct(
    SIZE,
    (c_void_p, "stream workspace"),
    (c_size_t, "workspace_size max_workspace"),
    (POINTER(Query), "query"),
)
ARGS = {
    "linear": struct(SIZE, (POINTER(Tensor), "x weight bias d0 d1 y")),
    "linear_backward": struct(
        SIZE,
        (POINTER(Tensor), "x weight bias d0 d1 preactivation dy x_preactivation"),
        (Gradient, "dx dweight dbias"),
    ),
    "linear_softmax": struct(
        SIZE,
        (POINTER(Tensor), "x weight bias y lse lse_remainder"),
        (Number, "scale"),
        (c_int32, "log"),
    ),
    "gated_mlp": struct(
        SIZE,
        (POINTER(Tensor), "x gate_weight value_weight down_weight gate_bias value_bias down_bias"),
        (POINTER(Tensor), "y gate value"),
        (c_int32, "activation"),
    ),
    "attention": struct(
        SIZE,
        (POINTER(Tensor), "q k v bias mask sinks query_starts key_starts key_lengths"),
        (POINTER(Tensor), "dropout_state y"),
    ),
}


@functools.cache
def library():
    path = Path(epifuse.__file__).parents[2] / "libepifuse.so"
    if not path.exists():
        pytest.skip("needs the shared library, which a wheel does not have")
    loaded = ctypes.CDLL(str(path))
    loaded.ef_last_error.restype = ctypes.c_char_p
    return loaded


def view(tensor):
    device = 0x10000 + tensor.device.index if tensor.is_cuda else 0
    layout = tensor.dim(), tuple(tensor.shape), tensor.stride()
    return ctypes.pointer(Tensor(tensor.data_ptr(), DTYPES[tensor.dtype], device, *layout))


def sized(kind, **fields):
    fields = {name: view(each) if torch.is_tensor(each) else each for name, each in fields.items()}
    return kind(ctypes.sizeof(kind), **fields)


def call(name, fields, **execution):
    arguments = sized(ARGS[name], **fields), sized(Exec, **execution)
    if getattr(library(), f"ef_{name}")(*map(ctypes.byref, arguments)) != 0:
        raise RuntimeError(library().ef_last_error().decode())


BATCH, HEADS, KEY_HEADS, HEAD_SIZE, WIDTH, WORDS, CAPACITY = 3, 4, 2, 64, 96, 301, 160
WEIGHTS = {
    "embedding": (WORDS, WIDTH),
    "qkv": ((HEADS + 2 * KEY_HEADS) * HEAD_SIZE, WIDTH),
    "out": (WIDTH, HEADS * HEAD_SIZE),
    "gate": (200, WIDTH),
    "value": (200, WIDTH),
    "down": (WIDTH, 200),
    "head": (WORDS, WIDTH),
}


def split_heads(qkv):
    """q, k and v as [..., H, S, D] from [..., S, all heads * D]."""
    heads = qkv.unflatten(-1, (-1, HEAD_SIZE)).transpose(-2, -3)
    return heads.split((HEADS, KEY_HEADS, KEY_HEADS), -3)


class Decoder:
    """One layer. Whatever changes between steps is in a tensor, so the calls never change."""

    def __init__(self, weights):
        new = weights["qkv"].new_empty
        self.embedding = weights["embedding"]
        self.lengths = new(BATCH, dtype=torch.int32).zero_()
        self.tokens = new(BATCH, 1, dtype=torch.int64).zero_()
        self.cache = new(2, BATCH, KEY_HEADS, CAPACITY, HEAD_SIZE).fill_(torch.nan)
        self.x, self.logprobs = new(BATCH, 1, WIDTH), new(BATCH, 1, WORDS)
        qkv, mixed = new(BATCH, 1, len(weights["qkv"])), new(BATCH, 1, HEADS, HEAD_SIZE)
        q, *self.new_entries = split_heads(qkv)
        x, (k, v), y = self.x, self.cache, torch.empty_like(self.x)
        mlp = {f"{name}_weight": weights[name] for name in ("gate", "value", "down")}
        self.calls = [
            ("linear", {"x": x, "weight": weights["qkv"], "y": qkv}),
            (
                "attention",
                {"q": q, "k": k, "v": v, "key_lengths": self.lengths, "y": mixed.transpose(1, 2)},
            ),
            ("linear", {"x": mixed.flatten(2), "weight": weights["out"], "d0": x, "y": x}),
            ("gated_mlp", {"x": x, **mlp, "activation": EF_SILU, "y": y}),
            ("linear_softmax", {"x": y, "weight": weights["head"], "log": 1, "y": self.logprobs}),
        ]
        queries = [sized(Query) for _ in self.calls]
        for each, query in zip(self.calls, queries, strict=True):
            call(*each, query=ctypes.pointer(query))
        self.workspace = new(max(1, *(each.workspace_size for each in queries)), dtype=torch.uint8)

    def step(self):
        execution = {
            "stream": torch.cuda.current_stream().cuda_stream if self.x.is_cuda else None,
            "workspace": self.workspace.data_ptr(),
            "workspace_size": len(self.workspace),
        }
        self.x.copy_(self.embedding[self.tokens])
        call(*self.calls[0], **execution)
        for cache, entry in zip(self.cache, self.new_entries, strict=True):
            cache.scatter_(2, self.lengths.long().view(-1, 1, 1, 1).expand_as(entry), entry)
        self.lengths += 1
        for each in self.calls[1:]:
            call(*each, **execution)


def without_a_cache(weights, tokens):
    """The log-probabilities after each token of one sequence, in f64."""
    weights = {name: weight.double() for name, weight in weights.items()}
    x = weights["embedding"][tokens]
    mixed = torch.nn.functional.scaled_dot_product_attention(
        *split_heads(x @ weights["qkv"].T), is_causal=True, enable_gqa=True
    )
    x = x + mixed.transpose(0, 1).flatten(1) @ weights["out"].T
    y = hidden(x, weights["gate"], weights["value"]) @ weights["down"].T
    return (y @ weights["head"].T).log_softmax(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cached_decoding(device, dtype):
    """On CUDA every step replays one graph, which is captured before any kernel has run."""
    weights = {
        name: (torch.randn(shape) * (1 if name == "embedding" else shape[1] ** -0.5))
        for name, shape in WEIGHTS.items()
    }
    weights = {name: weight.to(device, dtype) for name, weight in weights.items()}
    decoder = Decoder(weights)
    step = decoder.step
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay

    # A new sequence takes over each place of the batch at another step.
    restarts, results = (0, 17, 101), []
    tokens = torch.randint(WORDS, (150, BATCH), device=device)
    for index, current in enumerate(tokens):
        if index in restarts:
            decoder.lengths[restarts.index(index)] = 0
        decoder.tokens.copy_(current[:, None])
        step()
        results.append(decoder.logprobs[:, 0].clone())
    for place, start in enumerate(restarts):
        exact = without_a_cache(weights, tokens[start:, place])
        assert_near(torch.stack(results)[start:, place], exact, dtype)


def test_one_gradient_is_added_and_two_are_overwritten(device):
    x, weight, dy = (torch.randn(shape, device=device) for shape in ((9, 8), (7, 8), (9, 7)))
    dx, dweight, dbias = (torch.ones(shape, device=device) for shape in ((9, 8), (7, 8), (7,)))
    gradients = {
        "dx": Gradient(view(dx), 1),
        "dweight": Gradient(view(dweight), 0),
        "dbias": Gradient(view(dbias), 0),
    }
    call("linear_backward", {"x": x, "weight": weight, "dy": dy, **gradients})
    torch.testing.assert_close((dx, dweight, dbias), (1 + dy @ weight, dy.T @ x, dy.sum(0)))


def test_a_refusal_has_a_message():
    x = torch.ones(2, 3)
    with pytest.raises(RuntimeError, match="ef_linear: y is null"):
        call("linear", {"x": x, "weight": x})
