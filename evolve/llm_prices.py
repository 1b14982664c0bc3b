"""What a call costs, and the most that it may."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_BYTES_PER_TOKEN = 3  # on the low side for code and English, so that a guess errs toward more
_FRAMING_TOKENS = 32  # what a chat template may put around one message
_INPUT_RATE = re.compile(r"(input_cost_per_token|cache_creation_input_token_cost)(_above_\d+k_tokens)?")
_OUTPUT_RATE = re.compile(r"output_cost_per_(reasoning_)?token(_above_\d+k_tokens)?")


@dataclass(frozen=True)
class Price:
    """Dollars for a million tokens."""

    input: float
    output: float

    def of(self, tokens_in: int, tokens_out: int) -> float:
        return (self.input * tokens_in + self.output * tokens_out) / 1e6

    def __str__(self) -> str:
        return f"${self.input:g} in and ${self.output:g} out for a million tokens"


def listed_entries(table: Mapping[str, Any], provider: str, model: str) -> list[Mapping[str, Any]]:
    """What litellm's table has on a model. It is read directly, as litellm's own look-up may call a server."""
    bare = model.removeprefix(f"{provider}/")
    found = filter(None, map(table.get, (f"{provider}/{bare}", bare)))
    return [entry for entry in found if str(entry.get("litellm_provider")).startswith(provider)]


def listed_prices(entries: Sequence[Mapping[str, Any]]) -> tuple[Price, Price] | None:
    """The usual price, and the highest, which cache writes and long prompts pay. Zeros stand for "unknown"."""
    for entry in entries:
        usual = Price(*(1e6 * (entry.get(f"{side}_cost_per_token") or 0) for side in ("input", "output")))
        if usual.output:
            return usual, Price(_highest(entry, _INPUT_RATE), _highest(entry, _OUTPUT_RATE))
    return None


def _highest(entry: Mapping[str, Any], rates: re.Pattern[str]) -> float:
    return 1e6 * max((rate or 0 for key, rate in entry.items() if rates.fullmatch(key)), default=0)


def likely_tokens(*texts: str) -> int:
    return math.ceil(sum(len(text.encode(errors="replace")) for text in texts) / _BYTES_PER_TOKEN)


def most_tokens(messages: Sequence[Mapping[str, str]]) -> int:
    """No tokenizer makes more than one token of a byte."""
    return sum(len(message["content"].encode(errors="replace")) + _FRAMING_TOKENS for message in messages)
