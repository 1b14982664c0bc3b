"""The client for every model: litellm, kept quiet, with outages waited out."""

import asyncio
import contextlib
import functools
import importlib
import json
import logging
import os
import random
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from device_agents.records import InfrastructureError, InputError
from evolve.llm_endpoint import Endpoint, resolve
from evolve.llm_failures import ModelOut, Outage, PromptRefused, diagnose
from evolve.llm_prices import Price, likely_tokens, listed_entries, listed_prices

__all__ = ["ModelClient", "ModelOut", "PromptRefused", "Reply"]

FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 60.0
_LOOK_AROUND_S = 0.25
_SERVE_CLAUDE = ("bedrock", "vertex_ai", "azure_ai", "openrouter")

_open_clients: "weakref.WeakSet[ModelClient]" = weakref.WeakSet()


@dataclass(frozen=True)
class Reply:
    """A model's answer. `raw` is the whole response as JSON, and `seconds` leaves out failed tries and waits.

    Tokens that the server did not count are estimated.
    """

    text: str
    raw: str
    truncated: bool
    tokens_in: int
    tokens_out: int
    cost_usd: float | None
    seconds: float


class ModelClient:
    """Calls one model, from one event loop, any number of times at once.

    While calls fail for a reason that may pass, `outage` names it and `outage_since` is the `time.monotonic()` of
    the first failure. `on_wait` gets a line for each wait. Calls are costed at `price`, else at litellm's, else at
    `default_price`.
    """

    def __init__(
        self,
        model: str,
        *,
        api_base: str | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        timeout_s: float = 600,
        price: Price | None = None,
        default_price: Price | None = None,
        on_wait: Callable[[str], None] = lambda line: None,
    ) -> None:
        self.model = model
        self.price = self.highest_price = price or default_price  # settled by `start`
        self._stated_price = price
        self._open_calls = 0
        self.outage: str | None = None
        self.outage_since: float | None = None
        self._api_base = api_base
        settings = {"temperature": temperature, "max_tokens": max_tokens}
        self._settings = {name: value for name, value in settings.items() if value is not None}
        self._timeout_s = timeout_s
        self._on_wait = on_wait
        self._endpoint: Endpoint | None = None
        self._has_answered = self._takes_schemas = False
        self._failed_rounds = 0
        self._round_failed_at = 0.0
        self._resume_at = 0.0
        self._random = random.Random()

    async def start(self) -> None:
        """Load litellm and find the server, without calling it. Raises InputError for an unknown provider or no key."""
        self._endpoint = await asyncio.to_thread(self._prepare)
        _open_clients.add(self)

    @property
    def address(self) -> str:
        """The address in use, without credentials. Known once `start` has returned."""
        return self._started().address

    @property
    def worth_asking(self) -> bool:
        """In an outage, one call at a time finds out whether it is over, after each pause."""
        return not self.outage or (not self._open_calls and time.monotonic() >= self._resume_at)

    async def complete(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        patient: bool = True,
        schema: Mapping[str, object] | None = None,
        give_way: Callable[[], bool] = lambda: False,
    ) -> Reply:
        """Send chat messages, and wait out any outage until the model answers or the task is cancelled.

        Raises PromptRefused when this prompt cannot pass, InputError for a wrong key, model or setting, and
        InfrastructureError when the quota is used up, or in any outage if not `patient`. A wait ends in ModelOut once
        `give_way()`. The reply is held to a JSON `schema` if the model is known to take one, and its server agrees.
        """
        if not patient and self.outage:
            raise InfrastructureError(f"{self.model} at {self.address}: {self.outage}")
        self._open_calls += 1
        try:
            if not (schema and self._takes_schemas):
                return await self._persist(messages, {}, patient, give_way)
            shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}
            with contextlib.suppress(PromptRefused, InputError):
                return await self._persist(messages, {"response_format": shape}, patient, give_way)
            reply = await self._persist(messages, {}, patient, give_way)
            self._takes_schemas = False
            return reply
        finally:
            self._open_calls -= 1

    async def _persist(
        self, messages: Sequence[Mapping[str, str]], more: dict[str, Any], patient: bool, give_way: Callable[[], bool]
    ) -> Reply:
        endpoint = self._started()
        failures, retry_at = 0, 0.0
        while True:
            while (pause := max(self._resume_at, retry_at) - time.monotonic()) > 0:
                await asyncio.sleep(min(pause, _LOOK_AROUND_S) * self._random.uniform(1.0, 1.5))
                if patient and give_way():
                    raise ModelOut(f"{self.model} at {self.address} is not answering")
            began = time.monotonic()
            outcome = await self._try(endpoint, messages, more)
            if isinstance(outcome, Outage):
                if not patient:
                    raise InfrastructureError(f"{self.model} at {self.address}: {outcome.cause}")
                failures += 1
                retry_at = self._back_off(outcome, began, failures)
                continue
            self.outage, self.outage_since, self._failed_rounds = None, None, 0
            if isinstance(outcome, Exception):
                raise outcome
            self._has_answered = True
            return outcome

    async def close(self) -> None:
        """Release connections. litellm's are shared by the whole process, so the last client to close does it."""
        if self not in _open_clients:
            return
        _open_clients.discard(self)
        if _open_clients:
            return
        litellm = _litellm()
        worker = importlib.import_module("litellm.litellm_core_utils.logging_worker").GLOBAL_LOGGING_WORKER
        # litellm queues a callback just after each call, and warns at exit about any that never ran.
        await asyncio.sleep(0)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.flush(), 2.0)
        await worker.stop()
        await litellm.close_litellm_async_clients()
        litellm.in_memory_llm_clients_cache.flush_cache()

    def _prepare(self) -> Endpoint:
        litellm = _litellm()
        endpoint = resolve(litellm, self.model, self._api_base)
        if endpoint.provider.startswith("ollama"):
            # For a model with no price, litellm asks Ollama's default address, whatever address was given.
            entry = {"litellm_provider": endpoint.provider, "input_cost_per_token": 0.0, "output_cost_per_token": 0.0}
            litellm.model_cost.setdefault(self.model, entry)
        entries = listed_entries(litellm.model_cost, endpoint.provider, endpoint.arguments["model"])
        self._takes_schemas = any(entry.get("supports_response_schema") for entry in entries)
        if (listed := listed_prices(entries)) and not self._stated_price:
            self.price, self.highest_price = listed
        return endpoint

    def _started(self) -> Endpoint:
        if self._endpoint is None:
            raise RuntimeError("await ModelClient.start() first")
        return self._endpoint

    async def _try(
        self, endpoint: Endpoint, messages: Sequence[Mapping[str, str]], more: dict[str, Any]
    ) -> Reply | Outage | Exception:
        began = time.monotonic()
        try:
            # litellm's own time-out is per read, so a server that trickles bytes would never meet it.
            async with asyncio.timeout(self._timeout_s):
                response = await _litellm().acompletion(
                    messages=_as_sent(messages, endpoint),
                    timeout=self._timeout_s,
                    max_retries=0,
                    num_retries=0,
                    **endpoint.arguments,
                    **self._settings,
                    **more,
                )
        except Exception as error:
            return diagnose(error, endpoint, self._has_answered)
        reply = _read(response, endpoint, time.monotonic() - began)
        return self._costed(reply, messages) if isinstance(reply, Reply) else reply

    def _costed(self, reply: Reply, messages: Sequence[Mapping[str, str]]) -> Reply:
        tokens_in = reply.tokens_in or likely_tokens(*(message["content"] for message in messages))
        tokens_out = reply.tokens_out or min(likely_tokens(reply.text), int(self._settings.get("max_tokens", 10**9)))
        cost_usd = reply.cost_usd  # litellm's, which knows of cached tokens
        if self.price and (self._stated_price or not (cost_usd and reply.tokens_in and reply.tokens_out)):
            cost_usd = self.price.of(tokens_in, tokens_out)
        return replace(reply, tokens_in=tokens_in, tokens_out=tokens_out, cost_usd=cost_usd)

    def _back_off(self, outage: Outage, began: float, own_failures: int) -> float:
        """Pause every call, and return when the one that failed may try again."""
        now = time.monotonic()
        self.outage = outage.cause
        self.outage_since = self.outage_since or now
        # Calls that were in flight together saw one failure, not several.
        if began >= self._round_failed_at:
            self._failed_rounds += 1
            self._round_failed_at = now
            self._resume_at = max(self._resume_at, now + self._delay_s(self._failed_rounds))
        self._resume_at = max(self._resume_at, now + outage.retry_after_s)
        # A call that keeps failing while others succeed slows down alone.
        retry_at = max(self._resume_at, now + self._delay_s(own_failures))
        self._on_wait(f"{self.model} at {self.address}: {outage.cause}; trying again in {retry_at - now:.1f} s")
        return retry_at

    def _delay_s(self, failures: int) -> float:
        return min(FIRST_WAIT_S * 2.0 ** min(failures - 1, 30), LONGEST_WAIT_S) * self._random.uniform(0.6, 0.9)


@functools.cache
def _litellm() -> Any:
    os.environ["LITELLM_MODE"] = "PRODUCTION"  # in its default mode it loads a .env file
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # this and the next are otherwise fetched from GitHub
    os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
    for name in ("LiteLLM", "LiteLLM Router", "LiteLLM Proxy"):
        logging.getLogger(name).disabled = True
    litellm: Any = importlib.import_module("litellm")
    litellm.telemetry = False
    litellm.suppress_debug_info = True
    litellm.disable_hf_tokenizer_download = True
    litellm.disable_aiohttp_transport = True  # aiohttp reports sessions that outlive their loop on standard error
    return litellm


def _as_sent(messages: Sequence[Mapping[str, str]], endpoint: Endpoint) -> list[dict[str, Any]]:
    """Claude caches only a prefix that is marked. Other models need no mark, and their servers may refuse one."""
    sent: list[dict[str, Any]] = [{key: _encodable(value) for key, value in message.items()} for message in messages]
    is_claude = endpoint.provider in _SERVE_CLAUDE and "claude" in endpoint.model.lower()
    if (is_claude or endpoint.provider == "anthropic") and sent[0]["role"] == "system":
        sent[0]["content"] = [{"type": "text", "text": sent[0]["content"], "cache_control": {"type": "ephemeral"}}]
    return sent


def _read(response: Any, endpoint: Endpoint, seconds: float) -> Reply | Outage | PromptRefused:
    body = response.model_dump(warnings=False)
    if not body.get("choices"):
        return Outage("a malformed reply")
    choice = body["choices"][0]
    message = choice.get("message") or {}
    message = (message.get("provider_specific_fields") or {}) | message
    fields = (message.get(name) for name in ("content", "reasoning_content", "reasoning"))
    text = next((field for field in fields if isinstance(field, str) and field.strip()), "")
    if choice.get("finish_reason") == "content_filter" and not text:
        return PromptRefused(f"the content filter of the server at {endpoint.address} withheld the reply")
    usage = body.get("usage") or {}
    return Reply(
        text=_encodable(text),
        raw=json.dumps(body, default=str),
        truncated=choice.get("finish_reason") == "length",
        tokens_in=max(usage.get("prompt_tokens") or 0, 0),
        tokens_out=max(usage.get("completion_tokens") or 0, 0),
        cost_usd=response._hidden_params.get("response_cost") or None,
        seconds=seconds,
    )


def _encodable(text: str) -> str:
    """JSON can carry half of a surrogate pair, which neither HTTP nor SQLite will take."""
    return text.encode(errors="replace").decode()
