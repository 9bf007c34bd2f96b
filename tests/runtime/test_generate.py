"""`generate` on a loaded model, for requests that its workload did not make."""

import functools
import queue
import random
import threading
import types

import pytest
import small_models
import torch
from small_models import prompt
from stitching import bundle_for, saved

import kopt
from kopt.bundle.coverage import coverage

pytestmark = pytest.mark.usefixtures("without_code_generation")
PRODUCT = "def run(x, weight):\n    return x @ weight.T\n"


@pytest.mark.parametrize(
    ("make", "cache", "covers"),
    [
        (small_models.llama, None, ["prompt: batch 2 to 4, length 4 to 12", "decode: batch 2 to 4, cache 4 to 14"]),
        (
            small_models.t5,
            "static",
            [
                "encoder: batch 2 to 4, length 4 to 12",
                *(f"{x}: batch 2 to 4, source 4 to 12" for x in ("prompt", "decode")),
            ],
        ),
    ],
)
def test_other_prompts_sampling_and_streaming_are_optimised_without_compiling(tmp_path, make, cache, covers):
    def generate(model, given, **options):
        torch.manual_seed(1)
        return model.generate(**given, max_new_tokens=4, cache_implementation=cache, **options)

    model, sizes = make(), random.Random(0)
    bundle = bundle_for(model, lambda m: [generate(m, prompt(*x, True)) for x in ((4, 12), (2, 4))], "mm", PRODUCT)
    assert coverage(bundle.stitch.calls) == covers
    fast = kopt.load(model, saved(bundle, tmp_path), strict=True, on_miss="raise")
    kopt.warmup(fast)
    with torch.compiler.set_stance("fail_on_recompile"):
        for number in range(8):
            given = prompt(sizes.randint(2, 4), sizes.randint(4, 12), padded=True)
            sampled = functools.partial(generate, given=given, do_sample=number % 2 == 1)
            assert torch.equal(sampled(fast), sampled(model))
        tokens = queue.Queue()
        streamer = types.SimpleNamespace(put=tokens.put, end=lambda: tokens.put(None))
        threading.Thread(target=generate, args=(fast, given), kwargs={"streamer": streamer}).start()
        streamed = list(iter(functools.partial(tokens.get, timeout=60), None))
    assert torch.equal(torch.column_stack(streamed), generate(model, given))
    assert [path for path, count in kopt.status(fast).calls.items() if count] == ["optimised"]


def test_a_loop_of_the_users_own_is_warmed_up_though_its_cache_holds_a_class(tmp_path):
    import transformers

    @torch.no_grad()
    def loop(model):
        ids, cache = torch.tensor([[5, 6, 7]]), transformers.DynamicCache()
        return [ids := model(ids, past_key_values=cache).logits[:, -1:].argmax(-1) for _ in range(3)]

    model = small_models.llama()
    fast = kopt.load(model, saved(bundle_for(model, loop, "mm", PRODUCT), tmp_path), strict=True, on_miss="raise")
    kopt.warmup(fast)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert loop(fast) == loop(model)


def test_transformers_does_not_compile_the_loaded_model_again(tmp_path):
    import transformers

    config = transformers.CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    model, given = small_models.llama(), prompt(1, 3)

    def generate(model):
        return model.generate(**given, max_new_tokens=3, cache_implementation="static", compile_config=config)

    fast = kopt.load(model, saved(bundle_for(model, generate, "mm", PRODUCT), tmp_path), on_miss="raise")
    generate(fast)
    assert kopt.status(fast).calls["optimised"] == 3 and not hasattr(model, "_compiled_call")


def test_a_request_out_of_range_does_not_lengthen_the_cache_of_later_ones(tmp_path):
    def generate(model, length):
        return model.generate(**prompt(1, length), max_new_tokens=2, cache_implementation="static")

    model = small_models.llama()
    fast = kopt.load(
        model, saved(bundle_for(model, lambda m: generate(m, 3), "mm", PRODUCT), tmp_path), on_miss="raise"
    )
    generate(model, 9)
    with pytest.raises(kopt.IncompatibleBundle):
        generate(fast, 9)
    generate(fast, 3)
    assert kopt.status(fast).calls["optimised"] == 2
