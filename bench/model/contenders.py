"""The ways to run a workload. A contender is a patch, and optionally ":" and a mode."""

import importlib
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .generation import step_of_generation
from .trainer import steps_of_trainer
from .workloads import Workload

PATCHES = {
    "stock": "transformers with SDPA",
    "epifuse": "epifuse.transformers.patch",
    "liger": "Liger's patch",
    "unsloth": "Unsloth's model and adapters, without checkpointing",
}
PACKAGES = {"liger": "liger_kernel", "unsloth": "unsloth"}
MODES = {
    "layers": "compiles each layer, the last norm and the loss",
    "whole": "compiles the whole model",
    "replayed": "does so with CUDA graphs",
    "graph": "captures the eager step in a CUDA graph",
}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
IGNORED = -100


def import_packages(workload: Workload) -> None:
    """That takes longer than to build a model, and needs no device."""
    importlib.import_module("epifuse.transformers")
    if workload.lora_rank:
        importlib.import_module("peft")
    if workload.in_trainer:
        importlib.import_module("trl.trainer.sft_trainer")


def _load(workload: Workload) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if workload.config is None:
        config = transformers.AutoConfig.from_pretrained(workload.model)
        kind = getattr(transformers, config.architectures[0])
    else:
        kind = getattr(transformers, workload.model)
        config = kind.config_class()
        config = kind.config_class(
            **{
                config.attribute_map.get(name, name): value
                for name, value in workload.config.items()
            }
        )
    if not workload.dropout:
        config.update({name: 0.0 for name in vars(config) if "dropout" in name or "pdrop" in name})

    if workload.config is not None:
        with torch.device(workload.device):
            return kind._from_config(config, dtype=DTYPES[workload.dtype])
    model = kind.from_pretrained(workload.model, config=config, dtype=DTYPES[workload.dtype])
    for parameter in model.parameters():  # off the file's mapping, which may be unaligned
        parameter.data = parameter.data.clone()
    return model.to(workload.device)


def _tokenizer() -> Any:
    """For those who insist on one. It has only the special tokens."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    special = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad")}
    words = models.WordLevel({word: i for i, word in enumerate(special.values())}, "<unk>")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **special)


def _load_with_unsloth(workload: Workload) -> Any:
    """Unsloth takes only a checkpoint, with a tokenizer, and must be imported first."""
    from unsloth import FastLanguageModel

    with tempfile.TemporaryDirectory() as folder:
        _load(workload).save_pretrained(folder)
        _tokenizer().save_pretrained(folder)
        model, _ = FastLanguageModel.from_pretrained(
            folder,
            max_seq_length=workload.tokens,
            dtype=DTYPES[workload.dtype],
            load_in_4bit=False,
            use_gradient_checkpointing=False,
        )
    rank = workload.lora_rank
    return FastLanguageModel.get_peft_model(
        model, r=rank, lora_alpha=rank, use_gradient_checkpointing=False
    )


def _with_adapters(model: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))


def trained_parameters(model: Any) -> list[Tensor]:
    """In the order of their names, which every contender shares."""
    named = dict(model.named_parameters())
    return [named[name] for name in sorted(named) if named[name].requires_grad]


def _compile_layers(model: Any, with_loss: bool) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList):
            for layer in module:
                layer.compile()
    for child in model.base_model.children():
        if "Norm" in type(child).__name__:
            child.compile()
    if with_loss:
        model.loss_function = torch.compile(model.loss_function)


def build(workload: Workload, contender: str) -> Any:
    name, _, mode = contender.partition(":")
    model = _load_with_unsloth(workload) if name == "unsloth" else _load(workload)
    inner = model
    if name == "liger":
        from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)
    if workload.lora_rank:
        model = model if name == "unsloth" else _with_adapters(model, workload.lora_rank)
        # A new adapter's B is zero, and so would be the gradient of its A.
        seeded = torch.Generator().manual_seed(0)
        for adapter in trained_parameters(model):
            adapter.data.copy_(0.02 * torch.randn(adapter.shape, generator=seeded))
    if name == "epifuse":
        from epifuse.transformers import patch

        if (report := patch(model)).left_alone:
            print(report, flush=True)

    if mode == "layers":
        _compile_layers(inner, with_loss=name == "stock")
    elif mode in ("whole", "replayed"):
        model.compile(mode="reduce-overhead" if mode == "replayed" else None)
    return model.train(not workload.new_tokens)


def make_inputs(model: Any, workload: Workload) -> dict[str, Any]:
    """Random tokens with themselves as labels, and an image or a spectrogram if it takes one."""
    config, batch, seeded = model.config, workload.batch, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        given = torch.randn(batch, config.num_channels, *[config.image_size] * 2, generator=seeded)
        labels = torch.randint(config.num_labels, (batch,), generator=seeded)
    else:
        given = torch.randint(config.vocab_size, (batch, workload.tokens), generator=seeded)
        labels = given.where(torch.rand(given.shape, generator=seeded) < workload.labelled, IGNORED)
    if model.main_input_name == "input_features":
        shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
        given = torch.randn(shape, generator=seeded)
    given = given.to(workload.device, DTYPES[workload.dtype] if given.is_floating_point() else None)
    uncached = {"use_cache": False} if model.can_generate() else {}
    return {model.main_input_name: given, "labels": labels.to(workload.device), **uncached}


def make_step(model: Any, workload: Workload, contender: str) -> Callable[[], float]:
    """A training step gives the loss, and so waits for the device."""
    if workload.new_tokens:
        return step_of_generation(model, workload)
    inputs = make_inputs(model, workload)
    if workload.in_trainer:
        return steps_of_trainer(model, _tokenizer(), inputs["input_ids"])

    trained = trained_parameters(model)

    def enqueue() -> Tensor:
        for parameter in trained:  # as an optimiser does; the model's method walks its modules
            parameter.grad = None
        torch.compiler.cudagraph_mark_step_begin()
        loss: Tensor = model(**inputs).loss
        loss.backward()
        return loss.detach()

    if not contender.endswith(":graph"):
        return lambda: float(enqueue())

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            enqueue()
    with torch.cuda.graph(graph, stream=stream):
        loss = enqueue()

    def replay(_kept: object = inputs) -> float:  # the graph reads their memory
        graph.replay()
        return float(loss)

    return replay
