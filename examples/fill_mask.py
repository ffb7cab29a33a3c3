"""Fills in the masked words of a sentence, with the model's head computed by epifuse.

    python examples/fill_mask.py "The capital of France is [MASK]."

A masked language model ends in softmax(hidden @ weight.T + bias) over its whole vocabulary, which
is one call of linear_softmax. This prints the likeliest words, then compares that call with stock
PyTorch for accuracy and speed.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import epifuse
import epifuse.torch

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


@dataclass
class Head:
    """A model's last layer, and what one sentence feeds it."""

    text: str
    hidden: Tensor  # [tokens, hidden size]
    weight: Tensor  # [words, hidden size]
    bias: Tensor  # [words]
    masks: list[int]  # the masked tokens
    vocabulary: list[str]

    def to(self, device: str, dtype: torch.dtype) -> "Head":
        hidden, weight, bias = (t.to(device, dtype) for t in (self.hidden, self.weight, self.bias))
        return Head(self.text, hidden, weight, bias, self.masks, self.vocabulary)


def run_model(name: str, text: str) -> Head:
    from transformers import AutoModelForMaskedLM, AutoTokenizer, logging

    logging.set_verbosity_error()  # or it lists the weights of heads that we do not use
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoded = tokenizer(text.replace("[MASK]", tokenizer.mask_token), return_tensors="pt")
    masks = (encoded.input_ids[0] == tokenizer.mask_token_id).nonzero().flatten().tolist()
    if not masks:
        raise SystemExit("the sentence needs a [MASK]")

    model = AutoModelForMaskedLM.from_pretrained(name)
    decoder = model.get_output_embeddings()
    received: list[Tensor] = []
    decoder.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0][0]))
    model(**encoded)
    if not received:
        raise SystemExit(f"{name} does not end in a plain linear layer")

    words = len(decoder.weight)
    bias = torch.zeros(words) if decoder.bias is None else decoder.bias.detach()
    vocabulary = tokenizer.convert_ids_to_tokens(range(words))
    return Head(text, received[0], decoder.weight.detach(), bias, masks, vocabulary)


def fused(hidden: Tensor, head: Head) -> Tensor:
    probabilities: Tensor = epifuse.torch.linear_softmax(hidden, head.weight, head.bias)
    return probabilities


def stock(hidden: Tensor, head: Head) -> Tensor:
    return torch.nn.functional.linear(hidden, head.weight, head.bias).softmax(-1)


def show_words(head: Head, probabilities: Tensor, count: int) -> None:
    print(head.text)
    for mask in head.masks:
        print()
        for probability, word in zip(*probabilities[mask].topk(count), strict=True):
            print(f"  {probability:6.1%}  {head.vocabulary[word]}")


def show_agreement(head: Head, ours: Tensor) -> None:
    theirs = stock(head.hidden, head)
    exact = (head.hidden.double() @ head.weight.double().T + head.bias.double()).softmax(-1)
    same = (ours.argmax(-1) == theirs.argmax(-1)).sum()
    print(f"\nThe top word is PyTorch's at {same} of {len(ours)} tokens.")
    print(
        f"Largest error in a probability, against f64: epifuse {(ours - exact).abs().max():.1e},"
        f" PyTorch {(theirs - exact).abs().max():.1e}."
    )


def seconds_per_call(
    function: Callable[[Tensor, Head], Tensor], hidden: Tensor, head: Head
) -> float:
    calls = 20 if hidden.is_cuda else 1
    start = time.perf_counter()
    for _ in range(calls):
        function(hidden, head)
    if hidden.is_cuda:
        torch.cuda.synchronize(hidden.device)
    return (time.perf_counter() - start) / calls


def show_speed(head: Head, hidden: Tensor) -> None:
    with epifuse.trace() as calls:
        fused(hidden, head)
    rounds = [[seconds_per_call(f, hidden, head) for f in (fused, stock)] for _ in range(8)]
    ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))  # the first warms up
    print(
        f"\n{len(hidden)} tokens x {len(head.weight)} words: epifuse {ours * 1e3:.3f} ms,"
        f" PyTorch {theirs * 1e3:.3f} ms, {theirs / ours:.2f}x"
    )
    print(f"  {calls[0].path} path: {' '.join(calls[0].kernels)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fills in the masked words of a sentence.")
    add = parser.add_argument
    add("text", nargs="?", help='default: "The capital of France is [MASK]."')
    add("--model", default="google-bert/bert-base-uncased", help="a hub name or a folder")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=DTYPES, help="default: f32 on the CPU, bf16 on CUDA")
    add("--top", type=int, default=5, help="how many words to show")
    add("--save-head", type=Path, metavar="FILE", help="save the head and its input, in bf16")
    add("--head", type=Path, metavar="FILE", help="use such a file, with no model or network")
    arguments = parser.parse_args()
    if arguments.head and arguments.text:
        parser.error("a saved head comes with its own sentence")
    return arguments


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    if arguments.head:
        head = Head(**torch.load(arguments.head, weights_only=True))
    else:
        head = run_model(arguments.model, arguments.text or "The capital of France is [MASK].")
    if arguments.save_head:
        torch.save(vars(head.to("cpu", torch.bfloat16)), arguments.save_head)

    on_cpu = arguments.device == "cpu"
    head = head.to(arguments.device, DTYPES[arguments.dtype or ("f32" if on_cpu else "bf16")])
    probabilities = fused(head.hidden, head)
    show_words(head, probabilities, arguments.top)
    show_agreement(head, probabilities)
    show_speed(head, head.hidden)
    # A batch, made of the sentence over and over.
    tokens = torch.arange(256 if on_cpu else 8192) % len(head.hidden)
    show_speed(head, head.hidden[tokens])


if __name__ == "__main__":
    main()
