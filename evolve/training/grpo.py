"""Fine-tune a LoRA adapter with TRL's GRPO."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import peft
import transformers
import trl

from device_agents.records import InputError
from evolve.training.loading import ChatModel
from evolve.training.recipe import Recipe
from surrogate.llm import read_forecast
from surrogate.rewards import REWARDS

_SAVE_EVERY = 10  # steps


def fine_tune(
    rows: Iterable[dict[str, Any]], base: str, out: Path, recipe: Recipe, say: Callable[[str], None]
) -> dict[str, Any]:
    """Train on rows with a `prompt` and a `bin`, write the adapter into `out`, and return what happened.

    An interrupt keeps the steps that are done.
    """
    chat = ChatModel.load(base)
    fitting = [
        {"prompt": r["prompt"], "bin": r["bin"]} for r in rows if chat.has_room(r["prompt"], recipe.reply_tokens)
    ]
    if not fitting:
        raise InputError(f"no prompt fits the context of {base} beside a reply of --reply-tokens {recipe.reply_tokens}")
    say(f"training on the {len(fitting):,} accepted cases whose prompts fit the model's context")
    watcher = _Watcher(chat, out, recipe, say)
    with tempfile.TemporaryDirectory(prefix="kernelfarm-grpo-") as scratch, contextlib.redirect_stdout(sys.stderr):
        trainer = trl.GRPOTrainer(
            model=chat.model,
            processing_class=chat.tokenizer,
            reward_funcs=watcher.reward,
            args=_arguments(recipe, min(recipe.prompts, len(fitting)), scratch),
            train_dataset=datasets.Dataset.from_list(fitting),
            peft_config=peft.LoraConfig(
                task_type="CAUSAL_LM", r=recipe.rank, lora_alpha=2 * recipe.rank, target_modules="all-linear"
            ),
            callbacks=[watcher],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        try:
            trainer.train()
        except KeyboardInterrupt:
            if not watcher.rewards:
                raise
        watcher.save(trainer.model)
    return {
        "trained_on": len(fitting),
        "steps_done": len(watcher.rewards),
        "replies": watcher.replies,
        "readable": watcher.readable,
        "mean_rewards": watcher.rewards,
        # LoRA's second matrix starts at zero.
        "weights_moved": any(bool(p.any()) for name, p in trainer.model.named_parameters() if "lora_B" in name),
    }


def _arguments(recipe: Recipe, prompts: int, scratch: str) -> Any:
    return trl.GRPOConfig(
        output_dir=scratch,
        max_steps=recipe.steps,
        num_generations=recipe.generations,
        per_device_train_batch_size=1,  # prompts are long
        gradient_accumulation_steps=prompts * recipe.generations,
        max_completion_length=recipe.reply_tokens,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type="constant",
        seed=recipe.seed,
        bf16=transformers.utils.is_torch_bf16_gpu_available(),
        dataloader_pin_memory=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
        push_to_hub=False,
    )


class _Watcher(transformers.TrainerCallback):
    """Rewards the replies, reports each step, and saves now and then. `rewards` has each step's mean."""

    def __init__(self, chat: ChatModel, out: Path, recipe: Recipe, say: Callable[[str], None]) -> None:
        self._chat, self._out, self._recipe, self._say = chat, out, recipe, say
        self.replies = self.readable = 0
        self.rewards: list[float] = []
        self._latest: list[float] = []

    def reward(self, completions: list[list[dict[str, str]]], bin: list[int], **_: Any) -> list[float]:
        replies = [messages[-1].get("content") or "" for messages in completions]
        self.replies += len(replies)
        self.readable += sum(read_forecast(reply) is not None for reply in replies)
        self._latest = list(map(REWARDS[self._recipe.reward], replies, bin))
        return self._latest

    def on_step_end(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        self.rewards.append(fmean(self._latest))
        self._say(
            f"step {state.global_step} of {state.max_steps}: mean reward {self.rewards[-1]:.3f};"
            f" {self.readable:,} of {self.replies:,} replies so far were readable"
        )
        if state.global_step % _SAVE_EVERY == 0:
            self.save(context["model"])

    def save(self, model: Any) -> None:
        model.save_pretrained(self._out, save_embedding_layers=False)
        self._chat.tokenizer.save_pretrained(self._out)
