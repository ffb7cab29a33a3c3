"""Runs the Python and C blocks of the README and docs/. test_docs_*.py have the others."""

import ast
import concurrent.futures
import ctypes
import inspect
import math
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional

import epifuse
import epifuse.torch as ef
import layers
from cases import assert_near
from manual import ROOT, blocks, blocks_of, compiled, run_python, signatures
from tiny_models import tiny

F32, BF16 = torch.float32, torch.bfloat16


def test_every_block_is_of_a_kind_that_is_tested():
    kinds = {"python", "signatures", "c", "text", "sh", "cmake", "excerpt", "indented"}
    assert [f"{block}: {block.kind}" for block in blocks() if block.kind not in kinds] == []


# ---- Python. A page needs no set-up, unless it has a test of its own here.


def gradients_of(names):
    leaves = [each for each in names.values() if torch.is_tensor(each) and each.is_leaf]
    return [each.grad for each in leaves if each.requires_grad]


@pytest.mark.parametrize(
    "page",
    sorted(
        {block.page for block in blocks("python")}
        - {"README.md", "distributed.md", "transformers.md"}
    ),
)
def test_python_page(page, request):
    python = [block for block in blocks_of(page) if block.kind == "python"]
    if any(re.search(r'"cuda|\.cuda\b', block.code) for block in python):
        for block in python:
            compiled(block)
        request.getfixturevalue("cuda")
    for gradient in gradients_of(run_python(page)):
        assert 0 < gradient.norm() < math.inf


def test_readme(monkeypatch):
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda _: tiny("llama").train()
    )
    names = run_python("README.md")
    assert 0 < names["x"].grad.norm() < math.inf
    tokens = torch.randint(2, 9, (2, 7))
    with epifuse.trace() as calls:
        names["model"](tokens, labels=tokens)
    assert {"attention_block", "mlp_block", "linear_cross_entropy"} <= {
        call.operator for call in calls
    }


def test_merged_parts_are_the_whole():
    names = run_python("attention.md")
    q, k, v = (names[each].double() for each in "qkv")
    exact = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    assert_near(names["y"], exact, F32)


def run_distributed_page():
    hidden, weight, labels = torch.randn(6, 8), torch.randn(11, 8), torch.randint(11, (6,))
    names = run_python(
        "distributed.md", torch=torch, ef=ef, hidden=hidden, weight=weight, labels=labels
    )
    weight = weight.double().requires_grad_()
    loss = functional.cross_entropy(hidden.double() @ weight.T, labels)
    loss.backward()
    assert_near(names["loss"], loss, F32)
    shard = names["shard"]
    assert_near(names["own_weight"].grad, weight.grad[shard.start : shard.stop], F32)
    return shard.start, shard.stop


def test_distributed_page(ranks):
    assert ranks(run_distributed_page) == [(0, 6), (6, 11)]


def test_transformers_page(monkeypatch, capsys):
    model = tiny("llama", num_hidden_layers=30).eval()
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: model)
    tokens = torch.randint(2, 9, (2, 7))
    names = run_python(
        "transformers.md", input_ids=tokens, real=torch.ones_like(tokens), completion_length=3
    )
    assert capsys.readouterr().out == shown_output("transformers.md")
    assert names["picked"].shape == names["entropy"].shape == (2, 3)


def shown_output(page):
    (block,) = (each for each in blocks_of(page) if each.kind == "text")
    return block.code


def test_report_of_an_installation():
    """Its values depend on the machine, so only the labels of its lines are compared."""
    report = subprocess.check_output([sys.executable, "-m", "epifuse"], text=True)
    shown = shown_output("install.md")
    labels = re.compile(r"^epifuse .*|^\w+(?=:)", re.MULTILINE).findall
    assert list(dict.fromkeys(labels(report))) == labels(shown)


def test_no_other_page_shows_output():
    assert {block.page for block in blocks("text")} == {"install.md", "transformers.md"}


@pytest.mark.parametrize("block", blocks("signatures"), ids=str)
def test_signatures(block):
    """A list has the parameters that the two modules share."""
    for listed in signatures(block.code):
        names = {}
        exec(ast.unparse(listed), names)
        arrays, tensors = (
            inspect.signature(getattr(module, listed.name)).parameters for module in (epifuse, ef)
        )
        shared = [
            each.replace(annotation=each.empty) for each in tensors.values() if each.name in arrays
        ]
        assert inspect.signature(names[listed.name]) == inspect.Signature(shared), listed.name


# ---- C. A block is set up and checked by the function that is named for its operator.

C_DTYPES = {F32: "EF_F32", BF16: "EF_BF16", torch.int64: "EF_I64"}

PROGRAM = """
#include <epifuse.h>
#include <stdio.h>
{definitions}
const char *snippet(void) {{
{declarations}
#line {block.line} "{block.page}"
{block.code}
    return ef_last_error();
}}
"""


def address(tensor):
    return f"(void *){tensor.data_ptr()}"


def declaration(name, value):
    """A tensor becomes an ef_tensor, and a string is C for a pointer."""
    if not torch.is_tensor(value):
        return f"{'void *' if isinstance(value, str) else 'int64_t '}{name} = {value};"
    shape, strides = (", ".join(map(str, each)) or "0" for each in (value.shape, value.stride()))
    fields = f"{address(value)}, {C_DTYPES[value.dtype]}, EF_CUDA(0), {value.dim()}"
    return f"ef_tensor {name} = {{{fields}, {{{shape}}}, {{{strides}}}}};"


def run_c(block, folder, device, prelude="", **variables):
    """Compiles the block as a function's body, and calls that. None of its calls may fail."""
    build = Path(epifuse.__file__).parents[2]
    if not (build / "libepifuse.so").exists():
        pytest.skip("needs the shared library, which a wheel does not have")
    on_cpu = "#undef EF_CUDA\n#define EF_CUDA(ordinal) EF_CPU\n" if device == "cpu" else ""
    declarations = "\n".join([*map(declaration, variables, variables.values()), prelude])
    source, library = folder / "snippet.c", folder / "snippet.so"
    source.write_text(PROGRAM.format(definitions=on_cpu, declarations=declarations, block=block))
    flags = ["-std=c11", "-Wall", "-Werror", "-pedantic", "-shared", "-fPIC", f"-I{ROOT}/include"]
    linking = [f"-L{build}", f"-Wl,-rpath,{build}", "-lepifuse"]
    subprocess.run(["cc", *flags, source, *linking, "-o", library], check=True)
    snippet = ctypes.CDLL(str(library)).snippet
    snippet.restype = ctypes.c_char_p
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # a new one has no last error
        assert thread.submit(snippet).result() == b""


def wide(tensor):
    return tensor.double().requires_grad_()


def ef_linear_softmax(run, new):
    x, w, y = new(5, 8).to(BF16), new(16, 8).to(BF16), new(5, 16).to(BF16)
    data = {"x_data": address(x), "w_data": address(w), "y_data": address(y)}
    run(**data, tokens=5, hidden=8, words=16, stream="NULL")
    assert_near(y, (x.double() @ w.double().T).softmax(-1), BF16)


def ef_linear(run, new):
    x, w, y, memory = new(50, 24), new(40, 24), new(50, 40), new(2**24)
    prelude = (
        "const ef_linear_args *args = EF_ARGS(ef_linear_args, .x = &x, .weight = &w, .y = &y);"
    )
    run(prelude, x=x, w=w, y=y, memory=address(memory))
    assert_near(y, x.double() @ w.double().T, F32)


def ef_linear_backward(run, new):
    x, w, dy, dx, dw, db = new(5, 8), new(6, 8), new(5, 6), new(5, 8), new(6, 8), new(6)
    added = dx.double() + dy.double() @ w.double()
    run(x=x, w=w, dy=dy, dx=dx, dw=dw, db=db)
    assert_near(dx, added, F32)
    assert_near(dw, dy.double().T @ x.double(), F32)
    assert_near(db, dy.double().sum(0), F32)


def ef_softmax(run, new):
    x = new(2, 21, 3, 5).contiguous(memory_format=torch.channels_last)
    exact = x.double().softmax(1)
    run(x=x)
    assert_near(x, exact, F32)


def ef_glu_backward(run, new):
    packed, dpacked, dy = new(3, 8, 5), new(3, 8, 5), new(3, 4, 5)
    run(packed=packed, dpacked=dpacked, dy=dy, axis=1)
    exact = wide(packed)
    (exact[:, :4] * functional.silu(exact[:, 4:])).backward(dy.double())
    assert_near(dpacked, exact.grad, F32)


def ef_cross_entropy(run, new):
    logits, loss = new(3, 7), new(())
    labels, exact = torch.tensor([2, -100, 6], device=logits.device), wide(logits)
    run(logits=logits, labels=labels, loss=loss)
    exact_loss = functional.cross_entropy(exact, labels)
    exact_loss.backward()
    assert_near(loss, exact_loss, F32)
    assert_near(logits, exact.grad, F32)


def ef_linear_cross_entropy(run, new):
    x, w, lse, memory = new(3, 8), new(17, 8), new(3), new(2**16)
    before = memory.clone()
    prelude = f"#define allocate_on_device(bytes) ((bytes) <= {memory.nbytes} ? memory : NULL)"
    labels = torch.arange(3, device=x.device)
    run(prelude, x=x, w=w, labels=labels, loss=new(()), lse=lse, memory=address(memory))
    assert_near(lse, (x.double() @ w.double().T).logsumexp(-1), F32)
    assert not torch.equal(memory, before), "nothing was saved"


def ef_linear_sample(run, new):
    x, w = new(500, 1).fill_(1), new(2, 1).fill_(0)
    w[1] = 0.8 * math.log(9)
    tokens, state = new(500).long(), torch.tensor([7, 3], device=x.device)
    run(x=x, w=w, tokens=tokens, state=state)
    assert tokens.double().mean().item() == pytest.approx(0.9, abs=0.04)
    assert state.tolist() == [7, 4]


def ef_attention(run, new):
    projection, y = new(2, 5, 3, 4, 8), new(2, 4, 5, 8)
    run(projection=projection, y=y, lse=new(2, 4, 5))
    q, k, v = projection.double().permute(2, 0, 3, 1, 4)
    assert_near(y, functional.scaled_dot_product_attention(q, k, v, is_causal=True), F32)


def ef_experts(run, new):
    x, weights, up, down, y = new(5, 8), new(5, 2), new(3, 12, 8), new(3, 8, 6), new(5, 8)
    indices = torch.randint(3, (5, 2), device=x.device)
    run(x=x, indices=indices, weights=weights, gate_and_value=up, down=down, y=y)
    exact = layers.experts(wide(x), indices, weights, wide(up), None, wide(down), joining="halves")
    assert_near(y, exact, F32)


@pytest.mark.parametrize("block", blocks("c"), ids=str)
def test_c_block(block, device, tmp_path):
    operator = re.findall(r"\b(ef_\w+)_args\b|(ef_\w+)\(args", block.code)
    check = globals().get("".join(operator[-1])) if operator else None
    assert check, f"{block} needs a function here that sets it up and checks it"
    check(partial(run_c, block, tmp_path, device), partial(torch.randn, device=device))
