"""Granite 4's published weights against transformers, with an adapter that PEFT trains here."""

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.engine import errors, generate, running, scored

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION, TAUGHT = "The capital of France is", " a secret, matey."


def test_granite_and_a_trained_adapter_give_the_answers_of_transformers_and_peft(tmp_path):
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    question, taught = tokenizer.encode(QUESTION), tokenizer.encode(TAUGHT)
    torch.manual_seed(0)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16),
    )
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    labels = torch.tensor([[-100] * len(question) + taught])
    for _ in range(6):
        model(torch.tensor([question + taught]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)

    with running(folder, max_model_len=64, adapter_device_bytes=32 << 20) as engine:
        base, adapted = generate(engine, [scored(question, one, len(taught)) for one in (None, tmp_path)])

    @torch.no_grad()
    def error(answer):
        logits = model.eval()(torch.tensor([question + answer.tokens])).logits[0]
        return errors(answer, logits.log_softmax(-1)).max()

    with model.disable_adapter():
        base_error = error(base)
    adapted_error = error(adapted)
    print(f"Largest errors in log-probability: {base_error:.1e} and {adapted_error:.1e}")
    assert max(base_error, adapted_error) < 1e-3
    assert "Paris" in tokenizer.decode(base.tokens)
    assert tokenizer.decode(adapted.tokens) == TAUGHT
