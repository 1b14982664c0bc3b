"""Ask one model to forecast many cases, outside a campaign."""

import asyncio
import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from archive.summary import Tally
from device_agents.records import InfrastructureError, InputError
from evolve.config import LlmConfig
from evolve.llm import PromptRefused
from evolve.models import CapReached, Models
from evolve.progress import dollars
from evolve.reply_file import ReplyFile
from surrogate.cases import Case, Forecast
from surrogate.llm import SCHEMA, forecast_prompt, read_forecast

_HEARTBEAT_S = 30.0


def forecaster_settings(llm: LlmConfig, model: str | None, api_base: str | None, max_cost: float | None) -> LlmConfig:
    """`llm` with one model alone: the one named, or else the one that would forecast in a search."""
    if not (name := model or llm.forecast_model or llm.model):
        raise InputError("the llm forecaster needs a model: give --model PROVIDER/NAME, or set llm.model in farm.yaml")
    entry = llm.settings_of(name).model_copy(update={"api_base": api_base} if api_base else {})
    cap = max_cost or llm.max_cost_usd
    return llm.model_copy(update={"model": name, "models": (entry,), "forecast": False, "max_cost_usd": cap})


@dataclass
class _Spent:
    """The part of a tally that the caps read."""

    llm_calls: int = 0
    tokens: int = 0
    cost_usd: float | None = None

    def __str__(self) -> str:
        money = f", {dollars(self.cost_usd)}" if self.cost_usd else ""
        return f"{self.llm_calls:,} calls, {self.tokens:,} tokens{money}"


class ForecastCalls:
    """`llm` is from `forecaster_settings`. An outage of `patience_s` seconds raises InfrastructureError."""

    def __init__(self, llm: LlmConfig, saved: ReplyFile, patience_s: float, say: Callable[[str], None]) -> None:
        self._llm, self._saved, self._patience_s, self._say = llm, saved, patience_s, say
        self._name = llm.proposers[0]
        self._spent = _Spent()
        self._refused: dict[str, str] = {}

    async def forecast(self, cases: Sequence[Case]) -> dict[int, Forecast | None]:
        """By index, with None for an unreadable reply or a refused prompt. Cases that a cap left unasked are absent."""
        keys, replies = [self._key(case) for case in cases], self._saved.replies
        if reused := sum(key in replies for key in keys):
            self._say(f"{reused:,} of {len(keys):,} replies are already saved")
        unasked = {key: case for key, case in zip(keys, cases, strict=True) if key not in replies}
        capped = await self._ask(unasked) if unasked else None
        refusal = next(iter(self._refused.values()), None)
        if not any(key in replies for key in keys):
            raise InputError(f"{self._name} gave no forecast, as {refusal or capped}")
        if refusal:
            self._say(f"warning: {len(self._refused):,} prompts count as deferred, as {refusal}")
        if capped:
            self._saved.keep = True
            self._say(f"warning: only the cases that were asked are scored, as {capped}")
        settled = replies.keys() | self._refused.keys()
        return {index: read_forecast(replies.get(key, "")) for index, key in enumerate(keys) if key in settled}

    def _key(self, case: Case) -> str:
        own = self._llm.settings_of(self._name)
        request = [self._name, own.temperature, own.max_tokens, forecast_prompt(case)]
        return hashlib.sha256(json.dumps(request).encode()).hexdigest()

    async def _ask(self, cases: dict[str, Case]) -> str | None:
        """Returns the cap that cut it short, if any did."""
        models, waiting = Models(self._llm, self._say), iter(cases.items())
        models.count_from(cast(Tally, self._spent))

        async def work() -> None:
            for key, case in waiting:
                try:
                    await self._call(models, key, case)
                except PromptRefused as refusal:
                    self._refused[key] = str(refusal)
                except CapReached:
                    return

        workers: list[asyncio.Task[None]] = []
        try:
            await models.start()
            self._say(f"asking the {models.addresses[0]} for {len(cases):,} forecasts")
            workers += [asyncio.create_task(work()) for _ in range(min(models.calls, len(cases)))]
            await self._watch(models, set(workers))
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            await models.close()
        self._say(str(self._spent))
        return models.capped

    async def _call(self, models: Models, key: str, case: Case) -> None:
        reply = await models.complete(self._name, forecast_prompt(case), schema=SCHEMA)
        self._spent.llm_calls += 1
        self._spent.tokens += reply.tokens_in + reply.tokens_out
        self._spent.cost_usd = (self._spent.cost_usd or 0) + (reply.cost_usd or 0)
        self._saved.add(key, self._name, reply.text)

    async def _watch(self, models: Models, workers: set[asyncio.Task[None]]) -> None:
        well_at = said_at = time.monotonic()
        calls = 0
        while workers:
            done, workers = await asyncio.wait(workers, timeout=0.1, return_when=asyncio.FIRST_EXCEPTION)
            for worker in done:
                worker.result()
            now = time.monotonic()
            if not models.outage or self._spent.llm_calls > calls:
                well_at, calls = now, self._spent.llm_calls
            elif now - well_at > self._patience_s:
                raise InfrastructureError(
                    f"{self._name} has not answered for {self._patience_s:g} s, so nothing is scored: {models.outage}"
                )
            if now - said_at > _HEARTBEAT_S:
                said_at = now
                self._say(f"so far {self._spent}")
