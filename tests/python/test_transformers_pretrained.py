"""Published weights, whose activations are far less tame than random ones, against stock."""

import pytest
import torch
import transformers

from epifuse.transformers import patch, unpatch

TEXTS = ["The capital of France is Paris, which lies on the Seine.", "Water boils when it is hot."]
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "google/vit-base-patch16-224": transformers.AutoModelForImageClassification,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
}


@pytest.mark.parametrize("name", MODELS)
def test_results_are_stocks(name):
    if torch.cuda.is_available() and not transformers.utils.hub.try_to_load_from_cache(
        name, "config.json"
    ):
        pytest.skip("a GPU machine need not reach the hub")
    model = MODELS[name].from_pretrained(name, dtype=torch.float32)
    inputs = True  # the batch that `verify` makes up
    if model.main_input_name == "input_ids":
        inputs = dict(
            transformers.AutoTokenizer.from_pretrained(name)(
                TEXTS, padding=True, return_tensors="pt"
            )
        )
        inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)

    report = patch(model, verify=inputs)
    parts = {"attention", "mlp"} | (set() if "vit" in name else {"loss"})
    parts |= set() if model.config.is_encoder_decoder else {"layer"}
    assert report.patched.keys() - {"norm", "rope"} == parts
    assert "gradients" in report.verified
    assert max(report.verified.values()) < 1e-4, report

    if model.main_input_name == "input_ids" and model.can_generate():
        prompt = inputs["input_ids"][:1, :6]
        ours = model.generate(prompt, max_new_tokens=6, do_sample=False)
        unpatch(model)
        assert torch.equal(ours, model.generate(prompt, max_new_tokens=6, do_sample=False))
