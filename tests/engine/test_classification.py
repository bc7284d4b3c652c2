"""Adapters with a classification head run in the same batches as generation, and give PEFT's scores."""

import pytest

from lorakeet.engine.messages import Scores
from tests.support import tiny
from tests.support.classifiers import reference_scores, save_classifier
from tests.support.engine import TRITON, answers, drain, generate, prompt, request, running, scored
from tests.support.families import FAMILIES


@pytest.mark.parametrize(
    ("family", "config"),
    [(("llama", {}), {}), (("llama", {}), TRITON), (FAMILIES["gemma-2"], {"max_num_batched_tokens": 16})],
    ids=["torch", "triton", "tied and capped, in chunks"],
)
def test_scores_match_peft_in_a_batch_that_also_generates(tmp_path, family, config):
    model = tiny.save_model(tmp_path, family[0], **family[1])
    forms = [(3, None, {}), (1, None, {"use_dora": True}), (2, 270, {"modules_to_save": ["embed_tokens"]})]
    classified = [
        (request(prompt(20, labels, vocab or 259), folder, classify=True, max_tokens=1), folder, vocab)
        for labels, vocab, form in forms
        for folder in [save_classifier(tmp_path / str(labels), model, labels, vocab, **form)]
    ]
    generated = [
        scored(prompt(7), max_tokens=2),
        scored(prompt(9), tiny.save_adapter(tmp_path / "lm", model), 2),
    ]
    with running(model, **config) as engine:
        engine.step_loop.overlap = True
        for one in [generated[0], *(one for one, _, _ in classified), generated[1]]:
            engine.send(one)
        events = drain(engine)
    scores = {event.id: event.scores for event in events if isinstance(event, Scores)}
    for one, folder, vocab in classified:
        wanted = reference_scores(model, folder, one.prompt, vocab)
        assert scores[one.id] == pytest.approx(wanted.tolist(), abs=1e-3)
    tiny.assert_matches(answers(generated, events), model)


def test_a_classifier_does_not_generate_and_a_generator_does_not_classify(
    tiny_model, tiny_adapters, tmp_path
):
    requests = [
        request([5], save_classifier(tmp_path, tiny_model, 2)),
        request([5], tiny_adapters["small"], classify=True),
        request([5], classify=True),
    ]
    with running(tiny_model) as engine:
        classifier, *generators = generate(engine, requests)
    assert "generates no text" in classifier.failure.message
    assert all("has no classification head" in answer.failure.message for answer in generators)


def test_a_head_that_lora_adapts_is_refused_since_its_base_weight_is_lost(tiny_model, tmp_path):
    folder = save_classifier(tmp_path, tiny_model, 2, task_type=None, target_modules=["q_proj", "score"])
    with running(tiny_model) as engine:
        (answer,) = generate(engine, [request([5], folder, classify=True)])
    assert "must be saved whole" in answer.failure.message
