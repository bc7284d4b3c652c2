"""Tiny random models and adapters, and what transformers with PEFT answers for them."""

import copy
import functools
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from tests.support.engine import errors, reported

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Nothing here is a power of two, and three query heads share each KV head.
SHAPE = {
    "vocab_size": 259,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


VISION_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 72}
MULTIMODAL = {
    "gemma3": {"vision_config": VISION_TOWER, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": VISION_TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}},
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 8, "output_proj_dims": 8}
    },
    "mistral3": {"vision_config": VISION_TOWER, "image_token_index": 300, "tie_word_embeddings": False},
    "qwen2_5_vl": {"vision_config": QWEN_VISION},
    "qwen3_vl": {
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
        "tie_word_embeddings": True,
    },
    "qwen3_5": {"vision_config": QWEN_VISION},
    "qwen3_5_moe": {"vision_config": QWEN_VISION},
}
"""By model type, what its config has beside `text_config`."""


def byte_tokenizer(size=0):
    """One token for each byte, and made-up words to fill a vocabulary of `size`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = SPECIAL_TOKENS + alphabet
    tokens += [f"Ġw{index}" for index in range(size - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<|endoftext|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def _auto_class(config):
    return AutoModelForImageTextToText if config.model_type in MULTIMODAL else AutoModelForCausalLM


def save_model(folder, model_type="llama", seed=0, **config):
    fields = copy.deepcopy(SHAPE | config)
    if model_type in MULTIMODAL:
        inner = {"model_type": "ministral3"} if model_type == "mistral3" else {}
        fields = {"text_config": fields | inner} | copy.deepcopy(MULTIMODAL[model_type])
    whole = AutoConfig.for_model(model_type, **fields)
    save_weights(folder, whole, seed)
    byte_tokenizer(whole.get_text_config().vocab_size).save_pretrained(folder)
    return Path(folder)


def save_weights(folder, whole, seed=0):
    """With their config. Norms and biases are random too, so that leaving one out shows."""
    config = whole.get_text_config()
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        model = _auto_class(whole).from_config(whole, dtype=torch.float32)
    with torch.no_grad():
        scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
        for name, parameter in [*model.named_parameters(), *scalars]:
            if name.endswith("A_log"):  # Slow decay, so that a recurrent state remembers the whole prompt.
                parameter.uniform_(-6, -1)
            elif name.endswith(("conv1d.weight", "sinks")):
                parameter.normal_()
            elif parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            else:
                parameter.normal_(std=config.hidden_size**-0.5)
    model.save_pretrained(folder)


@functools.lru_cache(maxsize=2)
def _base(folder, dtype):
    auto_class = _auto_class(AutoConfig.from_pretrained(folder))
    model = auto_class.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return model.to(DEVICE)


forget_bases = _base.cache_clear


def load_base(folder, dtype=torch.float32, vocab=None):
    model = copy.deepcopy(_base(str(folder), dtype))
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    return model


def save_adapter(folder, model_folder, rank=8, seed=0, vocab=None, **config):
    """PEFT starts B at zero, where an adapter does nothing: move everything that it would train.

    With `vocab`, the model is resized first, and the adapter has a tokenizer of its own.
    """
    config = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"} | config
    torch.manual_seed(seed)
    base = load_base(model_folder, vocab=vocab)
    if base.config.model_type == "gemma4" and config["target_modules"] != "all-linear":
        config["exclude_modules"] = ".*vision_tower.*"  # Its q_proj and the others are no nn.Linear.
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(config)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.3 * max(rank, 8) ** -0.5)
    model.save_pretrained(folder)
    if vocab:
        byte_tokenizer(vocab).save_pretrained(folder)
        (Path(folder) / "resized").write_text(str(vocab))
    return Path(folder)


def save_split_qkv_adapter(folder, model_folder):
    """Qwen3.5's in_proj_qkv adapted in three parts, as Tinker does. First comes the same, whole, for PEFT."""
    whole = save_adapter(folder / "whole", model_folder, rank=12, target_modules=["in_proj_qkv"])
    config = AutoConfig.from_pretrained(model_folder).get_text_config()
    saved, parts = load_file(file := whole / "adapter_model.safetensors"), {}
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    for name, tensor in saved.items():
        pieces = tensor.chunk(3)
        if "lora_B" in name:
            pieces = tensor[:, :4].tensor_split([keys, 2 * keys])
            saved[name] = torch.block_diag(*pieces)
        for part, piece in zip("qkv", pieces, strict=True):
            parts[name.replace("in_proj_qkv", f"in_proj_{part}")] = piece.clone(
                memory_format=torch.contiguous_format
            )
    save_file(saved, file)
    LoraConfig(r=4, lora_alpha=8, target_modules=["in_proj_q", "in_proj_k", "in_proj_v"]).save_pretrained(
        folder / "apart"
    )
    save_file(parts, folder / "apart" / file.name)
    return whole, folder / "apart"


def reference_logprobs(model_folder, adapter_folder, tokens, dtype=torch.float32):
    """Row i is the distribution of the token after `tokens[i]`."""
    resized = adapter_folder and Path(adapter_folder, "resized")
    model = load_base(model_folder, dtype, int(resized.read_text()) if resized and resized.exists() else None)
    if adapter_folder:
        model = PeftModel.from_pretrained(model, adapter_folder)
    with torch.no_grad():
        logits = model.eval()(torch.tensor([tokens], device=DEVICE)).logits[0]
    return logits.float().log_softmax(-1).cpu()


def reference_for(answer, model_folder, with_adapter=True, **options):
    """The oracle's distributions over the very tokens of an engine's answer."""
    adapter = answer.request.adapter.folder if with_adapter and answer.request.adapter else None
    return reference_logprobs(model_folder, adapter, answer.request.prompt + answer.tokens, **options)


def assert_matches(answers, model_folder, tolerance=1e-3):
    """Also that each adapter moves its answer by far more than the tolerance."""
    for answer in answers:
        assert errors(answer, reference_for(answer, model_folder)).max() < tolerance, answer.request.adapter
        if answer.request.adapter:
            size = _base(str(model_folder), torch.float32).config.get_text_config().vocab_size
            known = [token % size for token in answer.request.prompt + answer.tokens]
            positions, tokens, values = reported(answer)
            plain = reference_logprobs(model_folder, None, known)[positions, tokens % size]
            assert (values - plain).abs().max() > 0.1, answer.request.adapter
