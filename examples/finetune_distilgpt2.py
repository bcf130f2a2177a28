"""Fine-tune a pretrained Hugging Face model under the guard, with torchmetrics and DataLoader workers.

    pip install transformers
    python examples/finetune_distilgpt2.py           # no leak, and no warning
    python examples/finetune_distilgpt2.py --leak    # it names the list that keeps every step's logits

The text is Python's own documentation, so only the model is downloaded.
"""

import argparse
from pydoc_data.topics import topics

import lightning.pytorch as L
import torch
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from transformers import AutoModelForCausalLM, AutoTokenizer

from guardtrain import MemoryGuard

NAME = "distilbert/distilgpt2"
TOKENS, BATCH_SIZE, BATCHES_AN_EPOCH = 24, 2, 20


class LanguageModel(L.LightningModule):
    def __init__(self, leak: bool) -> None:
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained(NAME).train()
        self.gpt.requires_grad_(False)
        self.gpt.transformer.h[-2:].requires_grad_(True)  # the top two blocks are enough for a CPU
        self.perplexity = Perplexity()
        self.leak = leak
        self.predictions: list[torch.Tensor] = []

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        output = self.gpt(tokens, labels=tokens, use_cache=False)
        if self.leak:
            self.predictions.append(output.logits.detach())
        self.log("loss", output.loss, prog_bar=True)
        return output.loss

    def validation_step(self, tokens: torch.Tensor, batch_idx: int) -> None:
        self.perplexity.update(self.gpt(tokens, use_cache=False).logits[:, :-1], tokens[:, 1:])
        self.log("perplexity", self.perplexity, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=1e-4)


def loaders() -> tuple[DataLoader, DataLoader]:
    text = " ".join(topics["specialnames"].split())
    count = BATCH_SIZE * (BATCHES_AN_EPOCH + 2)
    tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"]
    rows = torch.tensor(tokens[: count * TOKENS]).view(count, TOKENS)
    train, held_out = rows[: -2 * BATCH_SIZE], rows[-2 * BATCH_SIZE :]
    return (
        DataLoader(train, BATCH_SIZE, shuffle=True, num_workers=2, persistent_workers=True),
        DataLoader(held_out, BATCH_SIZE),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--leak", action="store_true", help="keep every step's logits, about 9 MiB")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    L.seed_everything(0)
    trainer = L.Trainer(
        callbacks=[MemoryGuard()],
        max_epochs=arguments.epochs,
        devices=1,
        log_every_n_steps=5,
        enable_checkpointing=False,
    )
    trainer.fit(LanguageModel(arguments.leak), *loaders())
