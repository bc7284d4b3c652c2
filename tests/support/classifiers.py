"""Sequence-classification and reward adapters, and what transformers with PEFT answers for them."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from tests.support.tiny import DEVICE


def _base(model_folder, num_labels, vocab):
    model = AutoModelForSequenceClassification.from_pretrained(
        model_folder, num_labels=num_labels, dtype=torch.float32, attn_implementation="eager"
    )
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    return model.to(DEVICE)


def save_classifier(folder, model_folder, num_labels, vocab=None, **config):
    torch.manual_seed(num_labels)
    config = {"task_type": "SEQ_CLS", "r": 4, "target_modules": "all-linear"} | config
    model = get_peft_model(_base(model_folder, num_labels, vocab), LoraConfig(**config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    return Path(folder)


def reference_scores(model_folder, folder, tokens, vocab=None):
    num_labels = len(load_file(Path(folder, "adapter_model.safetensors"))["base_model.model.score.weight"])
    model = PeftModel.from_pretrained(_base(model_folder, num_labels, vocab), folder).eval()
    with torch.no_grad():
        return model(torch.tensor([tokens], device=DEVICE)).logits[0].cpu()
