"""A forecaster that runs in this process."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from device_agents.records import InputError
from evolve.training.loading import ChatModel
from surrogate.cases import Case, Forecast
from surrogate.llm import forecast_prompt, read_forecast

_HEARTBEAT_S = 30.0


def forecast_locally(
    folder: Path, cases: Sequence[Case], reply_tokens: int, say: Callable[[str], None]
) -> list[Forecast | None]:
    """Decodes greedily. A prompt that leaves no room for the reply in the model's context is deferred."""
    say(f"asking the model in {folder} for {len(cases):,} forecasts")
    chat, said_at = ChatModel.load(str(folder)), time.monotonic()
    replies: list[str | None] = []
    for messages in map(forecast_prompt, cases):
        replies.append(_reply(chat, messages, reply_tokens) if chat.has_room(messages, reply_tokens) else None)
        if time.monotonic() - said_at > _HEARTBEAT_S:
            said_at = time.monotonic()
            say(f"so far {len(replies):,} of {len(cases):,}")
    if (too_long := replies.count(None)) == len(replies):
        raise InputError(f"no prompt fits the context of {folder} beside a reply of --reply-tokens {reply_tokens}")
    if too_long:
        say(f"warning: {too_long:,} prompts do not fit the model's context, and count as deferred")
    return [read_forecast(reply or "") for reply in replies]


def _reply(chat: ChatModel, messages: list[dict[str, str]], most_tokens: int) -> str:
    prompt = chat.tokens(messages).to(chat.model.device)
    tokens = chat.model.generate(**prompt, max_new_tokens=most_tokens, do_sample=False)
    return str(chat.tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
