"""QLoRA: whole layers over bitsandbytes' 4-bit weights."""

import contextlib
import copy
import functools

import peft
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import BaseTorchDispatchMode

import epifuse
from epifuse.transformers import _quantised, patch
from test_transformers_changes import WAYS, halving
from tiny_models import attention_is_ours, batch, step, tiny

bitsandbytes = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def load(tmp_path, device):
    """Gives a stock model and a patched one."""
    if not attention_is_ours(device):
        pytest.skip("needs a Hopper GPU")

    def load(family="qwen2", dtype=torch.bfloat16, prepare=False, **settings):
        tiny(family, intermediate_size=128).save_pretrained(tmp_path)
        settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype, **settings}
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
        stock = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, device_map=device, dtype=dtype
        )
        stock = peft.prepare_model_for_kbit_training(stock) if prepare else stock
        adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        stock = peft.get_peft_model(stock, adapters).train()
        patch(ours := copy.deepcopy(stock))
        return stock, ours

    return load


def whole_layers(stock, ours, context=contextlib.nullcontext, **changes):
    """Also compares a step of the two."""
    run = step(batch("left", stock.device) | changes)
    with context():
        expected = run(stock)
        with epifuse.trace() as calls:
            got = run(ours)
    tolerance = 0.05 if any(each.itemsize == 2 for each in stock.parameters()) else 1e-4
    tolerance = 0.05 if isinstance(context(), torch.autocast) else tolerance
    for name, value in expected.items():
        assert (got[name] - value).norm() < tolerance * value.norm(), name
    return sum(call.operator == "attention_block_backward" for call in calls)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {}),
        ("qwen3", {"bnb_4bit_use_double_quant": True}),
        ("phi3", {"bnb_4bit_quant_type": "fp4"}),
        ("llama", {"bnb_4bit_quant_storage": torch.bfloat16}),
        ("llama", {"bnb_4bit_compute_dtype": torch.float32}),
        ("qwen2", {"dtype": torch.float32}),
    ],
)
def test_a_layer_is_two_blocks(load, family, settings, device):
    if device == "cuda" and "dtype" in settings:
        pytest.skip("f32 attention stays PyTorch's on a GPU")
    stock, ours = load(family, **settings)
    assert patch(ours).patched["layer"] == "fused"
    assert whole_layers(stock, ours) == whole_layers(stock, ours, use_cache=True) == 2


def test_prepared_with_checkpoints_under_autocast(load, device):
    autocast = functools.partial(torch.autocast, device, torch.bfloat16)
    assert whole_layers(*load(prepare=True), autocast) == 2


@pytest.mark.parametrize("mode", [contextlib.nullcontext, BaseTorchDispatchMode])
def test_no_unpacked_weight_is_kept(load, mode, monkeypatch):
    (stock, ours), storages, unpack = load(), [], _quantised.Packed.unpack

    def noting(packed):
        weight = unpack(packed)
        storages.append(StorageWeakRef(weight.untyped_storage()))
        return weight

    monkeypatch.setattr(_quantised.Packed, "unpack", noting)
    with mode():
        loss = ours(**batch("plain", ours.device)).loss
    assert [each.expired() for each in storages] == [True] * 14
    loss.backward()
    assert [each.expired() for each in storages] == [True] * 28
    ours.zero_grad()
    assert whole_layers(stock, ours, mode) == 2


@pytest.mark.parametrize("way", ["hook", "instance", "subclass"])
def test_a_watched_base(load, way):
    models = load()
    for model in models:
        WAYS[way](model.model.model.layers[0].self_attn.v_proj.base_layer)
    assert whole_layers(*models) == 1


def test_a_replaced_product(load, monkeypatch):
    models = load()
    assert whole_layers(*models) == 2
    monkeypatch.setattr(bitsandbytes, "matmul_4bit", halving(bitsandbytes.matmul_4bit))
    assert whole_layers(*models) == 0


def test_another_dtype_of_products_is_obeyed(load):
    assert whole_layers(*load(bnb_4bit_compute_dtype=torch.float16)) == 0
