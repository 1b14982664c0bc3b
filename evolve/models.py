"""The models of a run: which of them answer, what their calls cost, and when a cap ends the spending."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from archive.summary import Tally
from device_agents.records import InputError
from evolve.config import LlmConfig, ModelConfig
from evolve.llm import ModelClient, ModelOut, Reply
from evolve.llm_caps import CapReached, Caps
from evolve.llm_failures import QuotaSpent
from evolve.llm_prices import Price, most_tokens

__all__ = ["CapReached", "ModelOut", "Models"]

LONG_REPLY_TOKENS = 32_768  # set aside for a reply when there is no max_tokens
_OUTPUT_WEIGHT = 4  # about how much more than a prompt's token providers charge for a reply's
_LEAST_PRICE = Price(0.01, 0.01 * _OUTPUT_WEIGHT)  # even a free model's calls take time


class Models:
    """All the searches of a run share them. `names` are those that propose, the leader first.

    `turns` bounds the calls in flight at `calls`. The lanes keep count in `lanes` and `replies`.
    """

    def __init__(self, config: LlmConfig, say: Callable[[str], None]) -> None:
        self._config, self._say = config, say
        self.names = config.proposers
        self.calls, self.turns = config.concurrency, asyncio.Semaphore(config.concurrency)
        self.replies = self.lanes = 0
        self._funded = list(self.names)  # those whose quota has not run out
        self._added: set[str] = set()  # while the run was live
        self._caps = Caps(config.max_total_tokens, config.max_cost_usd)
        used = (*self.names, config.forecast and config.forecast_model)
        self._settings = {name: config.settings_of(name) for name in used if name}
        self._clients = {name: self._client(own) for name, own in self._settings.items()}

    def _client(self, own: ModelConfig) -> ModelClient:
        return ModelClient(
            own.model, api_base=own.api_base, temperature=own.temperature, max_tokens=own.max_tokens,
            timeout_s=self._config.timeout, price=_price(own), default_price=_price(self._config), on_wait=self._say,
        )  # fmt: skip

    async def start(self) -> None:
        """Raises InputError for an unknown provider, a missing key, or a cap on money that could not be kept."""
        for client in self._clients.values():
            await self._start(client)

    async def _start(self, client: ModelClient) -> None:
        await client.start()
        if self._config.max_cost_usd is not None and client.price is None:
            raise InputError(
                f'a cap on money needs the price of the model "{client.model}", and none is known: set input_price and'
                " output_price (dollars for a million tokens) under llm in farm.yaml, or cap tokens instead"
            )

    async def add(self, own: ModelConfig) -> None:
        """Let one more propose, in the place of any of its name that is not answering. Raises as `start` does.

        If its server refuses it, it is dropped, since a slip at the keyboard must not end a run.
        """
        name, earlier = own.model, self._clients.get(own.model)
        if earlier and name in self._funded and not earlier.outage:
            raise InputError(f'the run already has the model "{name}", at {earlier.address}')
        client = self._client(own)
        try:
            await self._start(client)
        except BaseException:
            await client.close()
            raise
        self._settings[name], self._clients[name] = own, client
        self._added.add(name)
        self.names = tuple(dict.fromkeys((*self.names, name)))
        self._funded = list(dict.fromkeys((*self._funded, name)))
        if earlier:
            await earlier.close()

    def _drop(self, name: str, error: Exception) -> None:
        if name in self.names:
            self._say(f"warning: the run goes on without {name}, as {error}")
        self.names = tuple(each for each in self.names if each != name)
        self._funded = [each for each in self._funded if each != name]

    def __bool__(self) -> bool:
        return bool(self._funded)

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()

    @property
    def addresses(self) -> list[str]:
        """A line for each model, once started."""
        return [
            f"{'model' if name in self.names else 'forecasts by'} {name} at {client.address}"
            + (f" ({client.price})" if client.price else "")
            for name, client in self._clients.items()
            if name in (*self.names, self._config.forecast_model)
        ]

    @property
    def forecaster(self) -> str | None:
        """The one named for it, or else the first that is answering."""
        first = min(self._funded, key=lambda name: self._clients[name].outage is not None, default=None)
        return (self._config.forecast_model or first) if self._config.forecast else None

    @property
    def outage(self) -> str | None:
        """The cause, while no model that proposes is answering."""
        causes = {name: self._clients[name].outage for name in self._funded}
        if not all(causes.values()):
            return None
        return "; ".join(f"{name}: {cause}" if len(self.names) > 1 else f"{cause}" for name, cause in causes.items())

    def available(self) -> list[str]:
        """Those worth asking now, or all if none is. One in an outage is offered again when its pause is over."""
        return self._worth_asking() or list(self._funded)

    def _worth_asking(self) -> list[str]:
        return [name for name in self._funded if self._clients[name].worth_asking]

    def count_from(self, tally: Tally) -> None:
        """The caps are on this tally. Record each reply in it as soon as `complete` returns, with no await between."""
        self._caps.tally = tally

    @property
    def capped(self) -> str | None:
        """Why no more calls are sent, once one has met a cap."""
        return self._caps.reached

    async def complete(
        self, name: str, messages: Sequence[Mapping[str, str]], patient: bool = True,
        schema: Mapping[str, object] | None = None,
    ) -> Reply:  # fmt: skip
        """As `ModelClient.complete`. Also raises CapReached, and if `patient`, ModelOut to have another asked."""
        client, limit = self._clients[name], self._settings[name].max_tokens
        most = most_tokens(messages), limit or LONG_REPLY_TOKENS
        most_usd = client.highest_price.of(*most) if client.highest_price else 0.0

        def give_way() -> bool:
            return client is not self._clients[name] or bool(set(self._worth_asking()) - {name})

        async with self._caps.room_for((sum(most), most_usd), certain=limit is not None):
            try:
                return await client.complete(messages, patient=patient, schema=schema, give_way=give_way)
            except (QuotaSpent, InputError) as error:
                if name in self._added:
                    self._drop(name, error)
                    raise ModelOut(str(error)) from None
                if isinstance(error, InputError):
                    raise
                if name not in self.names or self._funded == [name]:
                    raise
                if name in self._funded:
                    self._funded.remove(name)
                    self._say(f"warning: the run goes on with {', '.join(self._funded)}, as {error}")
                if not patient:
                    raise
                raise ModelOut(str(error)) from None

    def cost_of(self, name: str, tokens_in: int, tokens_out: int, cost_usd: float | None) -> float:
        """A call's cost in one unit for all: dollars if every model that proposes has a price, else weighted tokens.

        The call may be from an earlier run, of a model that is no longer in use.
        """
        prices = {each: price for each in self.names if (price := self._clients[each].price)}
        if not prices or len(prices) < len(self.names):
            return float(tokens_in + _OUTPUT_WEIGHT * tokens_out)
        if cost_usd is None:
            cost_usd = prices.get(name, prices[self.names[0]]).of(tokens_in, tokens_out)
        return max(cost_usd, _LEAST_PRICE.of(tokens_in, tokens_out))


def _price(settings: LlmConfig | ModelConfig) -> Price | None:
    if settings.input_price is None or settings.output_price is None:
        return None
    return Price(settings.input_price, settings.output_price)
