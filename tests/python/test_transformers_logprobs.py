"""`logprobs` against the logits of the stock model in f64."""

import peft
import pytest
import torch
import transformers

from epifuse.transformers import logprobs, patch
from tiny_models import FAMILIES, batch, check, gradients, patched, step_operators, tiny

HEAD = {"linear_cross_entropy", "linear_cross_entropy_backward"}


def compare(stock, ours, form, device="cpu", last=18, temperature=1.0, **keywords):
    inputs = batch(form, device)
    counted = inputs.pop("labels") != -100
    if "mask" in keywords:
        counted &= keywords["mask"]
    upstream = torch.randn(2, 3, last, device=device)

    def run(model):
        if model is ours:
            settings = {"last": last, "temperature": temperature, **keywords}
            picked, entropy = logprobs(model, **inputs, **settings, return_entropy=True)
            assert picked.dtype is entropy.dtype is torch.float32
            assert not torch.stack([picked, entropy])[:, ~counted[:, -last:]].any()
        else:
            logits = model(**inputs).logits[:, -last - 1 : -1].float()
            choice = torch.distributions.Categorical(logits=logits / temperature)
            picked = choice.log_prob(inputs["input_ids"][:, -last:]) * counted[:, -last:]
            entropy = choice.entropy() * counted[:, -last:]
        (torch.stack([picked, entropy]) * upstream).sum().backward()
        return {"picked": picked, "entropy": entropy, "gradients": gradients(model)}

    return check(run, stock, ours)


@pytest.mark.parametrize("form", ["both", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients(family, form, device):
    stock = tiny(family, device).eval()
    assert compare(stock, patched(stock), form, device) == step_operators(family, device)


def test_completions_at_a_temperature(device):
    stock, mask = tiny("gemma2", device), torch.rand(3, 19, device=device) < 0.7
    used = compare(stock, patched(stock), "left", device, last=6, temperature=0.7, mask=mask)
    assert used >= HEAD


def test_agrees_with_the_loss():
    model, inputs = patched(tiny("llama")), batch("plain")
    with torch.no_grad():
        picked = logprobs(model, inputs["input_ids"])
    assert picked.shape == (3, 18)
    torch.testing.assert_close(-picked.mean(), model(**inputs).loss)


def test_model_that_is_not_patched_stays_so():
    stock, ours = tiny("qwen3"), tiny("qwen3")
    assert compare(stock, ours, "right") == HEAD
    assert list(map(type, ours.modules())) == list(map(type, stock.modules()))


@pytest.mark.parametrize(
    ("config", "is_fused"),
    [
        (peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False), True),
        (peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False), False),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), True),
    ],
    ids=["lora", "lora on the head", "prompt"],
)
def test_peft(config, is_fused):
    stock = peft.get_peft_model(tiny("llama"), config)
    assert (compare(stock, patched(stock), "right", temperature=1.5) >= HEAD) == is_fused


@pytest.mark.parametrize(
    ("family", "settings"), [("granite", {"logits_scaling": 3.0}), ("cohere", {"logit_scale": 0.4})]
)
def test_scaled_logits(family, settings):
    stock, ours = (tiny(family, intermediate_size=32, **settings) for _ in range(2))
    assert compare(stock, ours, "both", last=11) == HEAD


def test_a_hooked_head_goes_through_its_logits():
    stock, ours = tiny("llama"), tiny("llama")
    for model in stock, ours:
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.sin())
    assert not compare(stock, ours, "both", last=11)


@pytest.mark.parametrize("hides_last", [False, True])
def test_stated_sequences_are_scored_alone(hides_last):
    model, tokens = patched(tiny("llama")), batch("plain")["input_ids"][:1, :12]
    inputs = {"cu_seq_lens_q": torch.tensor([0, 5, 12])}
    first, second = logprobs(model, tokens[:, :5]), logprobs(model, tokens[:, 5:])
    expected = torch.cat([first, torch.zeros(1, 1), second], 1)
    if hides_last:
        inputs["attention_mask"] = torch.arange(12)[None] < 11
        expected[:, -1] = 0
    torch.testing.assert_close(logprobs(model, tokens, **inputs), expected)


def test_results_may_be_changed_in_place():
    model, tokens = patched(tiny("llama")), batch("plain")["input_ids"]
    picked, entropy = logprobs(model, tokens, return_entropy=True)
    (4 * picked + (entropy + 1)).sum().backward()
    expected = gradients(model)
    picked, entropy = logprobs(model, tokens, return_entropy=True)
    picked *= 4
    entropy += 1
    (picked + entropy).sum().backward()
    torch.testing.assert_close(gradients(model), expected)


def test_compiles_to_one_graph():
    model, inputs = tiny("llama", num_hidden_layers=1), batch("right")
    del inputs["labels"]
    patch(model)
    compiled = torch.compile(logprobs, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(model, **inputs), logprobs(model, **inputs))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"input_ids": torch.ones(4, dtype=torch.int64)}, r"must be \[B, S > 1\], not \[4\]"),
        ({"last": 0}, "from 1 to 3, not 0"),
        ({"last": 4}, "from 1 to 3, not 4"),
        ({"mask": torch.ones(2, 3)}, r"mask must be \[2, 4\]"),
        ({"temperature": 0.0}, "above 0"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(ValueError, match=message):
        logprobs(tiny("llama"), **{"input_ids": torch.ones(2, 4, dtype=torch.int64), **keywords})


def test_a_masked_model_is_refused():
    model = tiny("bert", kind=transformers.AutoModelForMaskedLM, is_decoder=False)
    with pytest.raises(TypeError, match="no causal language model"):
        logprobs(model, batch("plain")["input_ids"])
