"""`generate` with a static cache replays a graph. On the CPU, a list of operators stands for it."""

import copy
import gc
import pickle
import threading
import weakref
from unittest import mock

import peft
import pytest
import torch
from accelerate import Accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import CompileConfig, PreTrainedModel, StaticCache

from epifuse.transformers import _capture, _replay, patch, unpatch
from tiny_models import attention_is_ours, batch, check, forced, fresh_accelerate, patched, tiny

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

NEW_TOKENS = 6
ONE_GRAPH = [NEW_TOKENS - 1]  # the prompt gives the first token


class Recording(TorchDispatchMode):
    """Like a graph, it leaves memory as it was, and later repeats its work in the same memory."""

    def __init__(self, function, device):
        super().__init__()
        self.calls, self.overwritten = [], []
        try:
            with self, mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
                self.result = function()
        finally:
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        for formal, given in zip(operator._schema.arguments, arguments, strict=False):
            if formal.is_write and given is not None:
                self.overwritten += [(each, each.clone()) for each in tree_leaves(given)]
        result = operator(*arguments, **keywords or {})
        if not (operator.is_view or "empty" in operator.name()):
            fixed = [each.detach() if torch.is_tensor(each) else each for each in arguments]
            self.calls.append((operator, fixed, keywords or {}, tree_leaves(result)))
        return result

    def replay(self):
        for operator, arguments, keywords, results in self.calls:
            for old, new in zip(
                results, tree_leaves(operator(*arguments, **keywords)), strict=True
            ):
                if torch.is_tensor(old):
                    old.copy_(new)

    @staticmethod
    def stream_for(device):
        return "the CPU"


@pytest.fixture
def replays(device, monkeypatch):
    """How often each graph has been replayed. Nothing is compiled, also for a stock model."""
    if not attention_is_ours(device):
        pytest.skip("the blocks do not decode on this device")
    counts = []

    class Counted(Recording if device == "cpu" else _capture.Graph):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.number = len(counts)
            counts.append(0)

        def replay(self):
            counts[self.number] += 1
            super().replay()

    def is_static(model, inputs, settings):
        has_cache = any(type(each) is StaticCache for each in inputs.values())
        return has_cache and not settings.disable_compile

    monkeypatch.setattr(_capture, "Graph", Counted)
    monkeypatch.setattr(PreTrainedModel, "get_compiled_call", lambda model, _: model.__call__)
    monkeypatch.setattr("transformers.GenerationMixin._valid_auto_compile_criteria", is_static)
    return counts


def generating(device, form="left", **settings):
    return forced(form, "static", device, new_tokens=NEW_TOKENS, disable_compile=False, **settings)


def with_adapters(model):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", copy.copy(config))
    return model


@pytest.mark.parametrize(
    ("family", "form"),
    [("qwen3", "plain"), ("qwen3", "left"), ("llama", "holes"), ("phi3", "left"), ("gpt2", "left")],
)
def test_one_graph_serves_every_token(family, form, device, replays):
    assert "rope" not in check(generating(device, form), tiny(family, device))
    assert replays == ONE_GRAPH


def test_with_experts(device, replays):
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}
    stock = tiny("qwen3_moe", device, num_key_value_heads=2, **sizes)
    stock.set_experts_implementation("eager")
    assert "experts" in check(generating(device), stock)
    assert replays == ONE_GRAPH


def test_under_autocast_and_inference_mode(device, replays):
    run = torch.inference_mode()(torch.autocast(device, torch.bfloat16)(generating(device)))
    check(run, tiny("gpt2", device, torch.float32), dtype=torch.bfloat16)
    assert replays == ONE_GRAPH


def test_as_a_trainer_leaves_it(device, replays):
    stock = tiny("gpt2", device, torch.float32)
    stock.enable_input_require_grads()
    with fresh_accelerate():
        ours = Accelerator(mixed_precision="bf16", cpu=device == "cpu").prepare(patched(stock))
    check(torch.autocast(device, torch.bfloat16)(generating(device)), stock, ours, torch.bfloat16)
    assert replays == ONE_GRAPH


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append(None)


@pytest.mark.parametrize(
    "search",
    [
        {},
        {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
        {"num_beams": 3},
        {"stopping_criteria": [lambda tokens, scores, **_: tokens[:, -1] % 3 == 0]},
        {"prefill_chunk_size": 6},
    ],
    ids=["greedy", "sampling", "beams", "stopping", "chunks"],
)
def test_the_tokens_are_stocks(search, device, replays):
    """In f32, so that there are no near ties."""
    stock, inputs = tiny("qwen3", device, torch.float32).eval(), batch("left", device)
    del inputs["labels"], inputs["use_cache"]
    found = []
    for model in patched(stock), stock:
        torch.manual_seed(0)
        streamer = None if "num_beams" in search else Streamer()
        tokens = model.generate(
            **inputs, max_new_tokens=9, cache_implementation="static", streamer=streamer, **search
        )
        found.append((tokens.tolist(), streamer))
    assert found[0] == found[1]
    assert any(replays) != ("num_beams" in search)  # transformers does not compile for beams either


def _scale(model):
    for parameter in model.parameters():
        parameter.mul_(0.9)


def _move(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.9


def _replace(model):
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.flip(0))


def _hook(model):
    model.get_input_embeddings().register_forward_hook(lambda _, x, y: -y)


def _set_attribute(model):
    model.get_decoder().rotary_emb.attention_scaling = 0.5


# Each change, and the replays of each graph if it comes after two of them. Unless memory has moved,
# the change is noticed during a third, which is taken back.
CHANGES = {
    "in place": (_scale, [5]),
    "moved": (_move, [2, 3]),
    "replaced": (_replace, [3, 3]),
    "attribute": (_set_attribute, [3, 3]),
    "other adapter": (lambda model: model.set_adapter("other"), [3, 3]),
    "merged": (lambda model: (model.merge_adapter(), _scale(model)), [3, 3]),
    "hook": (_hook, [3]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_at_the_next_token_and_in_the_next_call(name, device, replays):
    change, expected = CHANGES[name]

    def run(model):
        def process(tokens, scores):
            if tokens.shape[1] == 9 + 2:
                change(model)
            return scores

        during = generating(device, logits_processor=[process])(model)
        return {**during, "after": generating(device)(model)["logits"]}

    assert "rope" not in check(run, with_adapters(tiny("llama", device)))
    assert replays == expected + ([] if name == "hook" else ONE_GRAPH)


def test_a_model_that_changes_at_each_token_is_soon_left_uncaptured(device, replays):
    def run(model):
        return generating(device, logits_processor=[lambda _, scores: _move(model) or scores])(
            model
        )

    check(run, tiny("llama", device))
    assert replays == [1] * _replay._MOST_CAPTURES


class Counting(torch.nn.Identity):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x


def test_code_of_others_runs_for_each_token(device, replays, monkeypatch):
    monkeypatch.setattr(Counting, "calls", 0)
    model = patched(tiny("gpt2", device))
    model.transformer.drop = Counting()
    generating(device)(model)
    assert (Counting.calls, replays) == (NEW_TOKENS, [])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_that_reads_the_device_runs_uncaptured(mode, device, replays):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock = tiny("llama", device, rope_parameters=rope, max_position_embeddings=11)
    check(mode()(generating(device)), stock)
    assert not replays
    check(generating(device), tiny("llama", device))
    assert replays == ONE_GRAPH


def test_hidden_states_are_those_of_each_token(device, replays):
    def run(model):
        output = model.eval().generate(
            batch("plain", device)["input_ids"],
            max_new_tokens=3,
            prefix_allowed_tokens_fn=lambda row, so_far: [len(so_far)],
            cache_implementation="static",
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
        return {i: torch.stack(each) for i, each in enumerate(output.hidden_states)}

    check(run, tiny("llama", device))
    assert not any(replays)


@torch.no_grad()
def test_a_loop_of_ones_own_keeps_its_logits_and_its_cache(device, replays):
    tokens = batch("plain", device)["input_ids"]

    def run(model):
        cache, call = StaticCache(model.config, max_cache_len=12), model.get_compiled_call(None)
        parts = tokens[:, :10].split([3, 1, 1, 1, 2, 1, 1], 1)
        logits = [call(input_ids=each, past_key_values=cache).logits for each in parts]
        assert [int(layer.get_seq_length()) for layer in cache.layers] == [10, 10]
        return {"logits": torch.cat(logits, 1), "keys": cache.layers[1].keys}

    check(run, tiny("llama", device).eval())
    assert replays == [5]


@torch.no_grad()
def test_a_cache_that_is_reordered_gets_a_new_graph(device, replays):
    tokens = batch("plain", device)["input_ids"]

    def run(model):
        cache, call = StaticCache(model.config, max_cache_len=8), model.get_compiled_call(None)
        for part in tokens[:, :4].split([3, 1], 1):
            call(input_ids=part, past_key_values=cache)
        earlier = cache.layers[0].keys
        cache.reorder_cache(torch.tensor([2, 0, 0], device=device))
        logits = call(input_ids=tokens[:, 4:5], past_key_values=cache).logits
        return {"logits": logits, "earlier": earlier}

    check(run, tiny("llama", device).eval())
    assert replays == [1, 1]


def test_who_is_left_to_the_compiler(device, replays):
    def is_replayed(model, compile_config=None):
        return type(model.get_compiled_call(compile_config)) is _replay.Replay

    stock = tiny("llama", device)
    model = patched(stock)
    assert is_replayed(model)
    assert is_replayed(pickle.loads(pickle.dumps(model)))
    assert not is_replayed(model, CompileConfig())
    assert not is_replayed(patched(stock, layer=False))
    assert not is_replayed(patched(tiny("mistral", device)))
    unpatch(model)
    assert not is_replayed(model)
    assert vars(model).keys() == vars(stock).keys()


def test_the_report_tells_what_runs(cuda):
    model = tiny("llama", cuda)
    assert "replays a CUDA graph" in patch(model).patched["generate"]
    _hook(model)
    assert "runs uncaptured" in patch(model).left_alone["generate"]
    assert "sliding window" in patch(tiny("mistral", cuda)).left_alone["generate"]


def test_no_memory_is_kept_or_lost(cuda):
    model, run = patched(tiny("llama", cuda)), generating(cuda)
    used = []
    for _ in range(6):
        run(model)
        used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert used[2] == used[5]
    weight = weakref.ref(model.lm_head.weight)
    gc.collect()
    del model
    assert weight() is None


def test_threads_have_graphs_of_their_own(cuda):
    model, forms, found = patched(tiny("llama", cuda)), ("plain", "left", "holes"), {}
    runs = {form: generating(cuda, form) for form in forms}
    threads = [
        threading.Thread(target=lambda form=form: found.update({form: runs[form](model)}))
        for form in forms
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for form in forms:
        assert torch.equal(found[form]["logits"], runs[form](model)["logits"])


def test_a_broken_capture_leaves_the_device_sound(cuda, monkeypatch):
    model, run = patched(tiny("llama", cuda)), generating(cuda)
    expected, embedding = run(model)["logits"], torch.nn.functional.embedding

    def waiting(*arguments):
        torch.cuda.current_stream().synchronize()
        return embedding(*arguments)

    with monkeypatch.context() as changes:
        changes.setattr(torch.nn.functional, "embedding", waiting)
        torch.testing.assert_close(run(model)["logits"], expected)
    assert model in _replay._broke_a_capture
    assert 0 <= torch.rand(1, device=cuda).item() < 1
    reserved = torch.cuda.memory_reserved()
    torch.empty(2**28, device=cuda)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved
    other = copy.deepcopy(model)
    assert torch.equal(run(other)["logits"], expected)
    assert other not in _replay._broke_a_capture
