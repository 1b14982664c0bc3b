"""The model's side of a search: send the director's questions, and store each reply before it is used."""

import collections
import dataclasses
from collections.abc import Callable

from archive.records import Call, Question, Waiting
from archive.store import Store
from device_agents.records import InfrastructureError, InputError, fields_of
from evolve.director import Director
from evolve.engine import Engine
from evolve.gates import MODEL, Gates
from evolve.llm import PromptRefused
from evolve.models import CapReached, ModelOut, Models
from mutators import prompts
from surrogate.llm import SCHEMA, read_forecast
from surrogate.tickets import Ticket

_MOST_REFUSALS = 12
_MOST_FRUITLESS_REPLIES = 50


class ModelLane:
    def __init__(
        self, director: Director, store: Store, gates: Gates, models: Models, engine: Engine,
        say: Callable[[str], None],
    ) -> None:  # fmt: skip
        self._director, self._store, self._gates, self._say = director, store, gates, say
        gates.lanes[MODEL].has_llm = models.forecaster is not None and gates.policy.width > 1
        self.models, self.calls, self._engine = models, models.calls, engine
        models.lanes += 1
        self.fruitless = 0  # replies in a row that gave nothing new to judge
        self.held = False  # calls that still await their turn are not sent
        self._refusals = 0
        self._warned: set[str] = set()
        self._retries: collections.deque[tuple[Question, str]] = collections.deque(maxlen=16)

    @property
    def most_waiting(self) -> int:
        """How many proposals it may have waiting or on order. Each is paid for, and ages as it waits."""
        return max(2, 2 * self.calls // max(self.models.lanes, 1))

    @property
    def worn_out(self) -> bool:
        return self.fruitless >= _MOST_FRUITLESS_REPLIES or self.models.capped is not None

    def dismiss(self) -> None:
        """There is no model any more."""
        self.held, self._gates.lanes[MODEL].has_llm = True, False
        self.models.lanes -= 1

    async def propose(self) -> Waiting | None:
        """Ask once. Returns the proposal, if the reply holds a new one."""
        async with self.models.turns:
            if self.held or not self.models:
                return None
            # What was too long for the model's context may fit without its trimmings.
            question, model = (
                self._retries.popleft()
                if self._retries
                else self._director.for_a_model(self.models.available(), brief=self._refusals > 0)
            )
            try:
                number, call = await self._ask(model, question)
            except (CapReached, ModelOut, PromptRefused) as refusal:
                if isinstance(refusal, CapReached | ModelOut):
                    self._director.put_back(question)
                    if question.kind == "retry" and (others := self.models.available()):
                        self._retries.append((question, others[0]))
                else:
                    self._director.note_refusal(question, model)
                    self._note_refusal(refusal)
                return None
        self._refusals, self.models.replies = 0, self.models.replies + 1
        if not question.mutator:
            self._director.read_advice(number, call)
            return None
        id = await self._director.read_kernel(number, call, self._engine)
        waiting = self._store.pending(id)
        if not waiting and (row := self._store.row(id))["state"] == "unparsable" and question.kind != "retry":
            messages = prompts.retry_prompt(question.messages, call.reply, row["message"])
            self._retries.append((dataclasses.replace(question, kind="retry", messages=messages), model))
        self.fruitless = 0 if waiting else self.fruitless + 1
        return waiting

    def _note_refusal(self, refusal: Exception) -> None:
        self._refusals += 1
        if self._refusals >= _MOST_REFUSALS:
            raise InputError(f"{self._refusals} prompts in a row were refused: {refusal}") from None
        self._say(f"a prompt was refused: {refusal}")

    async def _ask(self, model: str, question: Question, about: str | None = None) -> tuple[int, Call]:
        schema = SCHEMA if about else None
        reply = fields_of(await self.models.complete(model, question.messages, about is None, schema))
        call = Call(question, model, reply.pop("text"), **reply)
        return self._store.dialogue.record(call, about), call

    async def forecast(self, ticket: Ticket) -> None:
        """Whatever goes wrong with the forecast, its proposal is measured."""
        id, call = ticket.passage.id, self._store.dialogue.forecast_of(ticket.passage.id)
        try:
            if call is None or call.question.parents[0] != ticket.passage.anchor:
                async with self.models.turns:
                    if self.held or id not in self._gates.lanes[MODEL].waiting:
                        ticket.awaits_llm = False
                        return
                    _, call = await self._ask(self.models.forecaster or "", self._gates.question(ticket), about=id)
        except (CapReached, ModelOut, PromptRefused, InputError, InfrastructureError) as error:
            if not isinstance(error, CapReached):
                self._warn("a forecast failed, so its proposal will simply be measured", f": {error}")
            return self._gates.hear(ticket, None, 0.0, None)
        if (forecast := read_forecast(call.reply)) is None:
            self._warn("a reply held no forecast, so its proposal will simply be measured")
        if call.cost_usd is None and self._gates.policy.device_price:
            self._warn(f"{call.model} has no known price, so its forecasts are weighed by time, not by device_price")
        # A call takes one of the model's turns, and not all of its time.
        self._gates.hear(ticket, forecast, (call.seconds or 0.0) / self.calls, call.cost_usd)

    def _warn(self, once: str, detail: str = "") -> None:
        if once not in self._warned:
            self._warned.add(once)
            self._say(f"warning: {once}{detail}")
