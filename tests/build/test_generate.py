"""`generate`, on small models with random weights."""

import copy

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kopt
from kopt._torch.serving import inductor
from kopt.rules.draft import Draft


def llama(width, vocabulary):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": max(2, width // 128)}
    config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=1, eos_token_id=None, **sizes)
    return LlamaForCausalLM(config).eval()


def recipe(model, prompt, tokens, folder, **building):
    """With calls recorded by hand, and `forward` replaced. Gives eager's result, and the loaded tokens and status."""
    options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": tokens}
    calls = []

    def record(module, args, kwargs):
        if len(calls) < 2:
            calls.append(copy.deepcopy(kopt.Call(*args, **kwargs)))

    with model.register_forward_pre_hook(record, with_kwargs=True):
        eager = model.generate(prompt, output_scores=True, return_dict_in_generate=True, **options)
    kopt.build(model, calls, folder / "llama.kopt", work_dir=folder, **building)
    model.forward = kopt.load(model.forward, folder / "llama.kopt", strict=True, on_miss="raise")
    return eager, model.generate(prompt, **options), kopt.status(model.forward)


def test_every_step_is_optimised_and_gives_eager_s_token(tmp_path, monkeypatch):
    def head(graph):
        region = graph.region([max(i for i, node in enumerate(graph.nodes) if node.name == "mm")])
        yield Draft(region, "the same product", run=[f"return {region.variable(0)} @ {region.variable(1)}.T"])

    monkeypatch.setattr("kopt.rules.RULES", {"head": head})
    monkeypatch.setattr(
        inductor, "compile_graph", lambda module, inputs, config: module.forward
    )  # it would take a minute
    # With one token, the prompt's call differs from the others only in that its cache is empty.
    eager, tokens, status = recipe(llama(16, 32), torch.tensor([[5]]), 4, tmp_path, speed_gate=False, workers=1)
    assert torch.equal(tokens, eager.sequences)
    assert status.calls == {"optimised": 4, "compiled": 0, "eager": 0}


@pytest.mark.gpu
def test_the_rules_serve_every_step_of_a_wide_float32_llama(tmp_path):
    with torch.device("cuda"):
        model, prompt = llama(2048, 8192), torch.randint(8192, (512, 2))
    eager, tokens, status = recipe(model, prompt, 6, tmp_path, speed_gate=False)  # a slow host hides a step's gain
    assert status.calls == {"optimised": 6, "compiled": 0, "eager": 0}, kopt.inspect(tmp_path / "llama.kopt").build
    # Rounding decides a near tie, and among thousands of random choices there may be one.
    best, second = torch.stack(eager.scores, 1).topk(2).values.unbind(-1)
    clear = (best - second).amin(1) > 1e-4
    assert clear.sum() > 500 and torch.equal(tokens[clear], eager.sequences[clear])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_workload_builds_and_serves_other_prompts_on_a_gpu(tmp_path, mode):
    def generate(model, rows, length):
        torch.manual_seed(length)
        ids = torch.randint(512, (rows, length), device="cuda")
        return model.generate(ids, max_new_tokens=4, cache_implementation="static")

    with torch.device("cuda"):
        model = llama(256, 512)
    path, compile = tmp_path / "llama.kopt", {"mode": mode} if mode else {}
    kopt.build(model, lambda m: [generate(m, *x) for x in ((2, 4), (8, 40))], path, compile=compile, work_dir=tmp_path)
    fast = kopt.load(model, path, strict=True, on_miss="raise")
    graphs = kopt.warmup(fast).graphs
    found = [generate(fast, *x) for x in ((3, 9), (5, 33))]
    assert kopt.status(fast).graphs == graphs and not hasattr(model, "_compiled_call")
    assert all(map(torch.equal, found, [generate(model, *x) for x in ((3, 9), (5, 33))]))
