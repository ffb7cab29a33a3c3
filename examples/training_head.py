"""One training step of a pretrained model's head, computed by epifuse and checked against f64.

    python examples/training_head.py [--text FILE]

A causal language model ends in a linear layer and a cross-entropy over its whole vocabulary, which
is one call of linear_cross_entropy. This feeds it what the model makes of a text, and compares the
loss and both gradients with f64, beside stock PyTorch. If the model has gated MLPs, its last one is
checked likewise with gated_mlp. The exit status is 1 if epifuse is off by more than rounding.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import epifuse.torch

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
LOSS_SCALE = 1024.0  # as in any training in f16, where small gradients would underflow

Layer = Callable[..., Tensor]


@torch.no_grad()
def run_model(name: str, text: str, count: int) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The labels, the head's input and weight, and the same of the last gated MLP, if any."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    encoded = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=count + 1)
    tokens = torch.tensor(encoded.input_ids)
    if len(tokens) < 2:
        raise SystemExit("the text needs two tokens or more")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def capture(module: Any, *layers: Any) -> list[Tensor]:
        operands = [layer.weight.detach() for layer in layers]
        module.register_forward_pre_hook(lambda _, inputs: operands.insert(0, inputs[0][0]))
        return operands

    head, mlp = capture(*[model.get_output_embeddings()] * 2), []
    gated = [module for module in model.modules() if hasattr(module, "gate_proj")]
    if gated and getattr(model.config, "hidden_act", None) == "silu":
        mlp = capture(gated[-1], gated[-1].gate_proj, gated[-1].up_proj, gated[-1].down_proj)
    model(tokens[None, :-1])
    return tokens[1:], head, mlp


def step(layer: Layer, operands: Sequence[Tensor], dy: Tensor) -> list[Tensor]:
    leaves = [operand.detach().requires_grad_() for operand in operands]
    y = layer(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy.to(y.dtype))]


def worst_row(result: Tensor, exact: Tensor, terms: Tensor | float) -> float:
    """The largest error of a row, over its size and that of `terms`, which may have cancelled."""
    floor = torch.finfo(result.dtype).tiny * math.sqrt(result.shape[-1] if result.dim() else 1)
    return float(((result - exact).norm(dim=-1) / (exact.norm(dim=-1) + terms + floor)).max())


def compare(
    stock: Layer,
    ours: dict[str, Layer],
    operands: list[Tensor],
    dy: Tensor,
    outputs: dict[str, Tensor | float],
) -> float:
    """Prints the errors of the outputs, given with their terms. Returns ours in roundings."""
    exact = step(stock, [operand.double() for operand in operands], dy)
    errors = {
        label: list(map(worst_row, step(layer, operands, dy), exact, outputs.values()))
        for label, layer in {"PyTorch": stock, **ours}.items()
    }
    print(f"{'worst row, against f64':<24}" + "".join(f"{name:>12}" for name in outputs))
    for label, row in errors.items():
        print(f"  {label:<22}" + "".join(f"{error:>12.1e}" for error in row))
    # A logit near 100, which is usual, has errors of about 1e-4 from its sum in f32.
    rounding = max(torch.finfo(operands[0].dtype).eps / 2, 1e-4)
    return float(torch.tensor([errors[label] for label in ours]).max()) / rounding


def check_head(operands: list[Tensor], labels: Tensor) -> bool:
    def stock(hidden: Tensor, weight: Tensor) -> Tensor:
        logits = functional.linear(hidden, weight)
        return functional.cross_entropy(logits.float() if logits.itemsize < 4 else logits, labels)

    def fused(limit: int | None) -> Layer:
        return lambda hidden, weight: epifuse.torch.linear_cross_entropy(
            hidden, weight, labels, max_workspace=limit, out_dtype=torch.float32
        )

    loss = fused(None)(*operands)
    print(f"{len(labels)} tokens x {len(operands[1])} words: perplexity {loss.exp():.2f}")
    ours = {"epifuse": fused(None), "epifuse in 16 MiB": fused(16 * 2**20)}
    # Where the model is sure of a label, the label's own term cancels in both gradients.
    hidden, weight = (each.float().norm(dim=-1) * LOSS_SCALE / len(labels) for each in operands)
    of_labels = torch.zeros_like(weight).index_add_(0, labels, hidden)
    outputs: dict[str, Any] = {"loss": 0, "dhidden": weight[labels], "dweight": of_labels}
    return compare(stock, ours, operands, loss.new_tensor(LOSS_SCALE), outputs) <= 4


def check_mlp(operands: list[Tensor]) -> bool:
    def stock(x: Tensor, gate: Tensor, value: Tensor, down: Tensor) -> Tensor:
        return (functional.silu(x @ gate.T) * (x @ value.T)) @ down.T

    print("\nThe last gated MLP, with a random upstream gradient")
    outputs: dict[str, Any] = dict.fromkeys(["y", "dx", "dgate", "dvalue", "ddown"], 0)
    ours: dict[str, Layer] = {"epifuse": epifuse.torch.gated_mlp}
    # The saved gate is rounded, and SiLU magnifies that by the gate's size where it is negative.
    return compare(stock, ours, operands, torch.randn_like(operands[0]), outputs) <= 32


def main() -> int:
    parser = argparse.ArgumentParser(description="Checks a pretrained model's head against f64.")
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="default: epifuse's description of its design")
    add("--tokens", type=int, default=256, help="how many of the text's tokens to use")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=DTYPES, default="bf16")
    arguments = parser.parse_args()
    text = (arguments.text or Path(__file__).parents[1] / "docs/architecture.md").read_text()

    torch.manual_seed(0)
    labels, head, mlp = run_model(arguments.model, text, arguments.tokens)
    head, mlp = (
        [t.to(arguments.device, DTYPES[arguments.dtype]) for t in ts] for ts in (head, mlp)
    )
    agreements = [check_head(head, labels.to(arguments.device)), not mlp or check_mlp(mlp)]
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    raise SystemExit(main())
