"""Every form that is served, in one batch with the others, against PEFT."""

import pytest

from lorakeet.engine.messages import Load, Loaded
from tests.support import tiny
from tests.support.engine import TRITON, drain, generate, mixed, prompt, ref, request, running, scored
from tests.support.families import FAMILIES
from tests.support.forms import FORMS, TIED_FORMS, UNTIED_FORMS

BASES = {
    "untied, with biases": (
        ("llama", {"attention_bias": True, "num_attention_heads": 4}),
        FORMS | UNTIED_FORMS,
    ),
    "tied and scaled": (("gemma2", FAMILIES["gemma-2"][1] | {"head_dim": 16}), FORMS | TIED_FORMS),
    "biased head": (
        ("phi", {"num_attention_heads": 2}),
        {
            name: FORMS[name]
            for name in (
                "bias on the head",
                "saved embedding and head",
                "added with lora",
                "all biases",
                "dora on embedding and head",
            )
        },
    ),
}


@pytest.fixture(scope="module", params=BASES)
def base(request, tmp_path_factory):
    (kind, config), forms = BASES[request.param]
    model = tiny.save_model(tmp_path_factory.mktemp(kind), kind, **config)
    return model, {
        name: tiny.save_adapter(model / name, model, seed=seed, **form)
        for seed, (name, form) in enumerate(forms.items())
    }


def requests(adapters, lengths, max_tokens=3):
    """Adapters that add tokens are given some."""
    batch = mixed([None, *adapters.values()], lengths, max_tokens)
    for one, name in zip(batch[1:], adapters, strict=True):
        if name.startswith("added"):
            one.prompt[-2:] = [261, 260]
    return batch


@pytest.mark.parametrize("tp_size", [1, 2])
def test_all_forms_in_one_batch_give_pefts_answers(base, tp_size):
    model, adapters = base
    with running(model, max_num_seqs=32, tensor_parallel_size=tp_size, threads=1) as engine:
        tiny.assert_matches(generate(engine, requests(adapters, (21, 9, 14))), model)


@pytest.mark.gpu
def test_all_forms_give_pefts_answers_on_the_triton_path(base):
    model, adapters = base
    with running(model, max_num_seqs=32, **TRITON) as engine:
        tiny.assert_matches(generate(engine, requests(adapters, (21, 9, 14))), model)


def test_other_requests_never_see_an_adapters_added_tokens(base):
    model, adapters = base
    grown = adapters["added with lora"]
    folders = [None] * 12 + [grown]
    batch = [request([5], folder, max_tokens=60, temperature=1e6, seed=n) for n, folder in enumerate(folders)]
    batch += [
        request([5], grown, logit_bias={261: 100.0}, max_tokens=1),
        request([261]),
        request([262], grown),
    ]
    with running(model) as engine:
        *plain, _, biased, unknown, beyond = generate(engine, batch)
    assert max(token for answer in plain for token in answer.tokens) == 258
    assert biased.tokens == [261]
    assert unknown.failure.message == "token 261 is outside the vocabulary of 259"
    assert beyond.failure.message == "token 262 is outside the vocabulary of 262"


def test_a_vocabulary_cut_down_to_its_tokenizer_loses_the_rest(tmp_path):
    model = tiny.save_model(tmp_path, vocab_size=320)
    cut = tiny.save_adapter(model / "cut", model, vocab=270)
    with running(model) as engine:
        answers = generate(engine, [scored(prompt(9), cut), scored(prompt(9, vocab=320))])
    tiny.assert_matches(answers, model)


def test_a_saved_embedding_that_equals_the_bases_takes_no_memory(tmp_path):
    model = tiny.save_model(tmp_path, vocab_size=4000)
    forms = [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    ]
    folders = [tiny.save_adapter(model / str(n), model, rank=1, **form) for n, form in enumerate(forms)]
    table = 4000 * 72 * 4
    assert (folders[0] / "adapter_model.safetensors").stat().st_size > table
    with running(model) as engine:
        for number, folder in enumerate(folders):
            engine.send(Load(number, ref(folder)))
        sizes = [event.info.size_bytes for event in drain(engine) if isinstance(event, Loaded)]
    assert sizes[0] < table / 20
    assert sizes[1] > table


def test_trained_biases_of_modules_with_no_lora_match_peft_in_one_layer_of_triton_kernels(tmp_path):
    model = tiny.save_model(tmp_path, "qwen2", num_hidden_layers=1, num_attention_heads=2)
    adapter = tiny.save_adapter(model / "adapter", model, target_modules=["down_proj"], bias="all")
    with running(model, **TRITON) as engine:
        tiny.assert_matches(generate(engine, mixed([adapter], (3,), max_tokens=2)), model)
