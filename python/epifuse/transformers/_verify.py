"""One small batch through a model, to compare it stock and patched."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._guard import is_sharded

_TOKENS = 16
_SAMPLED_PARAMETERS = 8
# Relative, in norm. Roundings add up over the layers, and both runs have their own.
_TOLERANCES = {torch.float64: 1e-4, torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


def small_batch(model: Any) -> dict[str, Any]:
    """Two rows, one of them padded, with labels if the model has a language-model head."""
    config, seeded = model.config, torch.Generator().manual_seed(0)
    parameters = inspect.signature(model.forward).parameters
    classes = getattr(config.get_text_config(), "vocab_size", 2)
    # Special tokens, such as the one that stands for an image, lie at either end.
    tokens = torch.randint(classes // 4, classes // 2, (2, _TOKENS), generator=seeded, device="cpu")
    inputs: dict[str, Any] = {}
    if model.main_input_name == "input_ids":
        real = torch.ones_like(tokens)
        real[1, -3:] = 0
        inputs = {"input_ids": tokens, "attention_mask": real}
    elif model.main_input_name == "pixel_values" and isinstance(
        getattr(config, "image_size", None), int
    ):
        shape = (1, config.num_channels, config.image_size, config.image_size)
        inputs["pixel_values"] = torch.randn(shape, generator=seeded, device="cpu").to(model.dtype)
    elif model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        tokens, shape = tokens[:1], (1, config.num_mel_bins, 2 * config.max_source_positions)  # type: ignore[assignment]
        inputs["input_features"] = torch.randn(shape, generator=seeded, device="cpu").to(
            model.dtype
        )
    else:
        raise ValueError(f"patch: give verify= the inputs of one call of {type(model).__name__}")
    if "labels" in parameters and model.get_output_embeddings() is not None:
        inputs["labels"] = tokens
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and leaving the modes and the random state as they were."""
    modes = [(module, module.training) for module in model.modules()]
    gpus = {each.device for each in model.parameters() if each.is_cuda}
    try:
        with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def results(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The output, the loss, and a few parameters' gradients, which leave `.grad` as it is."""
    trained = [each for each in model.parameters() if each.requires_grad and each.dim() > 1]
    sampled = trained[:: len(trained) // _SAMPLED_PARAMETERS + 1]
    if any(map(is_sharded, model.modules())):  # FSDP gives gradients only to `.grad`
        sampled = []
    with _evaluating(model), torch.set_grad_enabled(bool(sampled)):
        output = model(**{**inputs, "return_dict": True})
        first = next(value for name, value in output.items() if name != "loss")
        found = {"output": first.detach()}
        if (loss := output.get("loss")) is not None:
            found["loss"] = loss.detach()
        else:
            loss = first.float().sin().mean()
        if sampled and loss.requires_grad:
            gradients = torch.autograd.grad(loss.sum(), sampled, materialize_grads=True)
            parts = [each.flatten()[:: each.numel() // 2**16 + 1] for each in gradients]
            found["gradients"] = torch.cat([part.float().cpu() for part in parts])
    return found


def differences(
    ours: dict[str, Tensor], stock: dict[str, Tensor], dtype: torch.dtype
) -> dict[str, float]:
    """Raises if one is more than rounding explains."""
    gaps = {}
    for name, expected in stock.items():
        found, expected = (each.double().nan_to_num(0, 0, 0) for each in (ours[name], expected))
        gaps[name] = float((found - expected).norm() / expected.norm().clamp(min=1e-30))
        if not gaps[name] <= _TOLERANCES[dtype]:
            raise RuntimeError(
                f"patch: {name} differs from stock's by {gaps[name]:.1e}, so nothing was patched"
            )
    return gaps
