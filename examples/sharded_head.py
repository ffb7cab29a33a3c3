"""Trains a classifier whose classes are divided among processes.

    torchrun --standalone --nproc-per-node 2 examples/sharded_head.py [--device cuda]

Every rank has the same batch and the same small network below the head, but only its own rows of
the head's weight. The task is to recognise a token from a noisy copy of its embedding. The exit
status is 1 if the first loss is not what one process computes from the whole weight.
"""

import argparse
import os

import torch
from torch import distributed

import epifuse.torch as ef

CLASSES, WIDTH, TOKENS = 2003, 64, 512


def train(device: torch.device, steps: int) -> None:
    torch.manual_seed(0)  # the same on every rank
    embeddings = torch.randn(CLASSES, WIDTH, device=device)
    body = torch.nn.Linear(WIDTH, WIDTH, device=device)
    whole = torch.randn(CLASSES, WIDTH, device=device) / WIDTH

    shard = ef.VocabularyShard(CLASSES)
    weight = torch.nn.Parameter(whole[shard.start : shard.stop].clone())
    optimizer = torch.optim.Adam([weight, *body.parameters()], lr=0.02)
    for step in range(steps):
        labels = torch.randint(CLASSES, (TOKENS,), device=device)
        hidden = body(embeddings[labels] + 0.5 * torch.randn(TOKENS, WIDTH, device=device))
        loss, prediction = ef.linear_cross_entropy(
            hidden, weight, labels, return_prediction=True, shard=shard
        )
        if step == 0:
            alone = torch.nn.functional.cross_entropy(hidden @ whole.T, labels)
            torch.testing.assert_close(loss, alone)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if distributed.get_rank() == 0 and (step % 10 == 0 or step == steps - 1):
            right = (prediction == labels).float().mean()
            print(f"step {step:3}  loss {loss.item():6.3f}  right {right.item():4.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=41)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error(
            "start this with torchrun, as in: torchrun --standalone --nproc-per-node 2 ..."
        )
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    train(torch.device(arguments.device), arguments.steps)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
