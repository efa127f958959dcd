"""Fine-tunes a language model on a text file. Kill it and start it again: it ends the same."""

import argparse
import hashlib
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TrainingArguments,
    default_data_collator,
)

from stepkeep.transformers import StepkeepTrainer

LENGTH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="a text file")
    parser.add_argument("--dir", required=True, help="the run folder")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()

    text = options.data.read_text(encoding="utf-8-sig")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, verbose=False)["input_ids"]
    pieces = [tokens[end - LENGTH : end] for end in range(LENGTH, len(tokens) + 1, LENGTH)]
    if not pieces:
        parser.error(f"{options.data} has fewer than {LENGTH} tokens")

    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = StepkeepTrainer(
        model=model,
        args=TrainingArguments(
            options.dir,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=2,
        ),
        train_dataset=[{"input_ids": piece, "labels": piece} for piece in pieces],
        processing_class=tokenizer,
        data_collator=default_data_collator,
    )
    trainer.configure_checkpoints(
        every_steps=4,
        keep_last=2,
        signals=["SIGTERM"],
        contract={"model": options.model, "text": hashlib.sha256(text.encode()).hexdigest()},
    )
    trainer.train()

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().float().cpu().numpy().data)
    print(f"step {trainer.state.global_step} weights {digest.hexdigest()}")


if __name__ == "__main__":
    main()
