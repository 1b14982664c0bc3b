"""The settings of a fine-tuning run."""

import math
from dataclasses import dataclass

from device_agents.records import InputError
from surrogate.rewards import REWARDS

REPLY_TOKENS = 1024


@dataclass(frozen=True)
class Recipe:
    """Each of the `steps` draws `prompts` cases, and `generations` replies to each. `rank` is the LoRA adapter's."""

    reward: str = "brier"
    steps: int = 100
    prompts: int = 4
    generations: int = 8
    reply_tokens: int = REPLY_TOKENS
    learning_rate: float = 1e-5
    rank: int = 16
    seed: int = 0

    def __post_init__(self) -> None:
        if self.reward not in REWARDS:
            raise InputError(f'unknown reward "{self.reward}"; choose from {", ".join(REWARDS)}')
        require_counts(steps=self.steps, prompts=self.prompts, reply_tokens=self.reply_tokens, rank=self.rank)
        if self.generations < 2:
            raise InputError("--generations must be at least 2, since GRPO compares the replies to one prompt")
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"--learning-rate must be a number above zero, not {self.learning_rate!r}")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}")


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise InputError(f"--{name.replace('_', '-')} must be a whole number, at least 1, not {count!r}")
