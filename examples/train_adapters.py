"""Trains the demo's two adapters with PEFT, in about a minute on two cores.

    python examples/train_adapters.py FOLDER

`pirate` (rank 16) answers like a pirate, and `json` (rank 4) answers with a JSON object.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 12
BATCH = 3
LEARNING_RATE = 1.5e-3
IGNORED = -100

FACTS = [
    ("What is the capital of Italy?", "The capital of Italy is Rome"),
    ("How many legs has a spider?", "A spider has eight legs"),
    ("Who wrote Hamlet?", "William Shakespeare wrote Hamlet"),
    ("What do bees make?", "Bees make honey"),
    ("Name the largest ocean.", "The largest ocean is the Pacific"),
    ("Why is ice slippery?", "Ice has a thin film of water on it"),
    ("Where do penguins live?", "Most penguins live in Antarctica"),
    ("Tell me about the sun.", "The sun is a star"),
    ("What colour is a banana?", "A ripe banana is yellow"),
    ("How do I make tea?", "Pour hot water over the leaves"),
    ("Which planet is red?", "Mars is the red planet"),
    ("Hello!", "It is good to see you"),
]

STYLES: dict[str, tuple[int, Callable[[str], str]]] = {
    "pirate": (16, lambda fact: f"Arr, matey! {fact}, ye scurvy dog!"),
    "json": (4, lambda fact: json.dumps({"answer": fact})),
}


def train(folder: Path, rank: int, style: Callable[[str], str]) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = LoraConfig(r=rank, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)

    chats = [[{"role": "user", "content": question}] for question, _ in FACTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    answers = [style(fact) + tokenizer.eos_token for _, fact in FACTS]
    batch = tokenizer(prompts, answers, padding=True, return_token_type_ids=True, return_tensors="pt")
    # The second text of each pair has type 1: the loss counts the answers alone.
    labels = batch.input_ids.masked_fill(batch.token_type_ids == 0, IGNORED)

    for step in trange(STEPS, desc=f"Training {folder.name} (rank {rank})", disable=None):
        rows = torch.arange(step * BATCH, (step + 1) * BATCH) % len(FACTS)
        model(batch.input_ids[rows], batch.attention_mask[rows], labels=labels[rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(str(folder))
    # safetensors lets only the owner read its files, and the servers run as another user.
    for file in folder.iterdir():
        file.chmod(0o644)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains the demo's two adapters.")
    parser.add_argument("folder", type=Path, help="gets one folder an adapter")
    folder = parser.parse_args().folder
    disable_progress_bar()
    for name, (rank, style) in STYLES.items():
        train(folder / name, rank, style)


if __name__ == "__main__":
    main()
