"""Reinforcement learning with TRL's asynchronous GRPO trainer, which pushes a new adapter at every step.

    pip install trl
    lorakeet serve HuggingFaceTB/SmolLM2-135M-Instruct --allow-runtime-adapters
    python examples/train_grpo.py FOLDER

The model learns to use short words. The server must be able to read FOLDER.
"""

import argparse
import re
from itertools import pairwise
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 16
TOPICS = ["the moon", "tea", "bees", "Rome", "ice", "chess", "trains", "bread", "owls", "rain"]


def short_words(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """The different words of up to four letters in an answer, for each token that it may have."""
    answers = [completion[0]["content"].lower() for completion in completions]
    return [len(set(re.findall(r"\b[a-z]{1,4}\b", answer))) / MAX_TOKENS for answer in answers]


def attention_on_a_cpu(
    module: object, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **tree: Any
) -> tuple[Tensor, None]:
    """TRL packs its samples as a tree of segments, and attends with FlashAttention, which needs a GPU.

    A segment's tokens see the path from the root to themselves.
    """
    visible = torch.zeros(query.shape[2], key.shape[2], dtype=torch.bool)
    segments = zip(pairwise(tree["tree_cu_seqlens_q"]), pairwise(tree["tree_cu_seqlens_k"]), strict=True)
    for (start, end), (path_start, path_end) in segments:
        visible[start:end, tree["tree_kv_index"][path_start:path_end]] = True
    out = scaled_dot_product_attention(query, key, value, visible.tril(), scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


def with_own_name(name: str) -> Any:
    """TRL calls every run's adapters trl-policy-vN, and has no setting for that."""

    class Trainer(AsyncGRPOTrainer):  # type: ignore[misc]
        def _init_lora_sync(self, model: object) -> Any:
            self._lora_name = name
            return super()._init_lora_sync(model)

    return Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="for the adapter")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--name", help="for its adapters, if other runs share the server")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu:  # TRL's own training side expects a GPU in these two places.
        async_grpo_trainer.tree_attention = attention_on_a_cpu
        async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    prompts = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS]
    trainer_class = with_own_name(args.name) if args.name else AsyncGRPOTrainer
    trainer = trainer_class(
        model=MODEL,
        reward_funcs=short_words,
        train_dataset=Dataset.from_dict({"prompt": prompts * args.steps}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        args=AsyncGRPOConfig(
            output_dir=args.folder,
            vllm_server_base_url=args.url,
            max_steps=args.steps,
            learning_rate=1e-3,
            max_completion_length=MAX_TOKENS,
            max_concurrent_rollouts=16,
            token_budget=320,
            max_staleness=2,
            bf16=on_gpu,
            gradient_checkpointing=False,
            report_to="none",
        ),
    )
    trainer.train()
    trainer.save_model()
    print(
        "Reward by step:", *(f"{log['reward']:.2f}" for log in trainer.state.log_history if "reward" in log)
    )


if __name__ == "__main__":
    main()
