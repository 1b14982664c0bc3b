"""Where a person or a coding agent stands in for the model. It runs in whichever process holds the folder's lock."""

import asyncio
import dataclasses
import weakref
from typing import Any, Protocol

from archive.records import BEST, Attempt, Call, Proposal, Question
from archive.store import Store
from archive.summary import Best, Scope
from archive.writer import Writer
from device_agents.embedding import without_loaders
from device_agents.languages import LANGUAGES, default_language, detect_language
from device_agents.records import InfrastructureError, InputError
from evolve.config import Config
from evolve.contest import unconfirmed
from evolve.director import Director
from evolve.exporting import matching
from evolve.front import Front
from evolve.gates import Gates
from evolve.search import Search
from evolve.verdicts import Prompt, Verdict, figures
from mutators.guidance import IN_USE
from surrogate.bins import BINS
from surrogate.llm import read_forecast


class Host(Protocol):
    """A live run, or a visit to a stopped one. Only a front needs an agent."""

    async def director(self, scope: Scope, language: str) -> Director: ...

    async def gates(self, scope: Scope, language: str) -> Gates: ...

    async def front(self, scope: Scope) -> Front: ...

    def pause(self, wanted: bool | None) -> bool | None:
        """Whether the run is now paused, or None if there is no run."""

    async def add_model(self, name: str, api_base: str | None) -> list[str]:
        """A line for each model that the run now has."""


class Desk:
    """If it `confirms`, a new best is confirmed before its verdict is given."""

    def __init__(self, writer: Writer, config: Config, host: Host, confirms: bool = False) -> None:
        self._writer, self._config, self._host, self._confirms = writer, config, host, confirms
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """`request` has the name of a method under "do", and its arguments."""
        arguments = dict(request)
        match arguments.pop("do"):
            case "ask":
                return (await self.ask(**arguments)).to_dict()
            case "tell":
                return (await self.tell(**arguments)).to_dict()
            case "try":
                return await self.try_out(**arguments)
            case "steer":
                return await self.steer(**arguments)
            case "add":
                return (await self.add(**arguments)).to_dict()
        raise InfrastructureError("the live campaign does not know this request; it may be an older kernelfarm")

    def _scope(self, task: str | None, device: str | None) -> Scope:
        if not (scopes := matching(self._writer.scopes(), task, device)):
            raise InputError("the campaign has no task yet; run it first")
        return scopes[0]["task"], scopes[0]["device"]

    async def steer(
        self, pause: bool | None, hint: str | None, clear_hints: bool, task: str | None, model: str | None,
        api_base: str | None,
    ) -> dict[str, Any]:  # fmt: skip
        id, hints = self._scope(task, None)[0] if task else None, self._writer.hints
        models = {"models": await self._host.add_model(model, api_base)} if model else {}
        paused = self._host.pause(pause)
        if clear_hints:
            hints.withdraw(id)
        if hint:
            hints.add(hint, id)
        return {"live": paused is not None, "paused": bool(paused), "hints": hints.in_force(id)} | models

    async def add(self, source: str, name: str, task: str | None) -> Verdict:
        """Judge a user's kernel as `--start` would have, on the first device that runs its language."""
        if not task and len(names := {row["name"] for row in self._writer.scopes()}) > 1:
            raise InputError(f"a kernel is for one task; choose with --task from {', '.join(sorted(names))}")
        first, backends = self._scope(task, None), LANGUAGES[detect_language(source)].backends
        scopes = [(row["task"], row["device"]) for row in self._writer.scopes() if row["task"] == first[0]]
        front = await self._host.front(
            next((s for s in scopes if self._writer.subject(s)[1].backend in backends), first)
        )
        store = front.store
        id = store.twin_of(source) or store.enter(Proposal(source, "start", note=name), library_only=False)[0]
        if not store.unjudged(id) and not store.was_cut_short(id):
            return Verdict(False, "duplicate", _known(store.row(id)), id, best=_best(store))
        return await self._see_through(front, front.search_in(store.language_of(source)), id)

    async def ask(self, kind: str | None, task: str | None, device: str | None, language: str | None) -> Prompt:
        scope = self._scope(task, device)
        where = self._writer.subject(scope)[1]
        fitting = [name for name in self._config.search.language if where.backend in LANGUAGES[name].backends]
        language = language or next(iter(fitting or self._config.search.language), default_language(where.backend))
        if language != "triton" and where.backend not in LANGUAGES[language].backends:
            raise InputError(f"{LANGUAGES[language].label} kernels do not run on {where.name}")
        if kind == "forecast":
            question = (await self._host.gates(scope, language)).for_the_desk()
        else:
            question = (await self._host.director(scope, language)).for_the_desk(kind)
        question = self._writer.visit(scope).dialogue.hand_out(question)
        return Prompt(str(question.id), question.kind, language, question.messages)

    async def tell(self, id: str, reply: str, model: str) -> Verdict:
        if (found := self._writer.question(id)) is None:
            raise InputError(f'this campaign has handed out no prompt with the id "{id[:40]}"; get one with ask')
        scope, question = found
        if question.kind == "forecast":
            return await self._hear(scope, Call(question, model, reply))
        if not question.mutator:
            director, call = await self._host.director(scope, question.language), Call(question, model, reply)
            used, message = director.read_advice(self._writer.visit(scope).dialogue.record(call), call)
            return Verdict(used, "ok" if used else "duplicate" if message == IN_USE else "unparsable", message)
        async with self._turns.setdefault(id, asyncio.Lock()):
            return await self._judge(await self._host.front(scope), question, Call(question, model, reply))

    async def _hear(self, scope: Scope, call: Call) -> Verdict:
        gates, about = await self._host.gates(scope, call.question.language), call.question.parents[1]
        self._writer.visit(scope).dialogue.record(call, about)
        if (forecast := read_forecast(call.reply)) is None:
            shape = f'{{"failure": f, "probabilities": [...]}}, with {len(BINS)} probabilities'
            return Verdict(False, "unparsable", f"the reply holds no forecast; end it with {shape}")
        if not gates.tell(call.question, forecast):
            return Verdict(False, "too_late", f"the search has moved on from {about}, so the forecast is not used")
        likeliest = BINS[forecast.probabilities.index(max(forecast.probabilities))].label
        gist = f"{forecast.failure:.0%} to fail, and otherwise most likely {likeliest}"
        return Verdict(True, "ok", f"the forecast for the proposal {about} is stored: {gist}")

    async def _judge(self, front: Front, question: Question, call: Call) -> Verdict:
        """The same answer again, after an interruption, carries on from where it was."""
        store, search = front.store, front.search_in(question.language)
        earlier = store.dialogue.replies_to(str(question.id))
        number, id = next(((n, made) for n, text, made in earlier if text == call.reply), (None, None))
        if number is None or (id and self._is_over(store, id)):
            number, id = store.dialogue.record(call), None
        id = id or await search.read_kernel(number, call)
        row = store.row(id)
        if row["state"] == "duplicate" and store.unjudged(twin := store.twin_of(row["source"]) or id):
            id, row = twin, store.row(twin)
        if row["state"] in ("duplicate", "unparsable"):
            return Verdict(False, row["state"], _not_judged(store, row), best=_best(store))
        for _, _, superseded in earlier:
            store.owe_repair(superseded or "", None)
        return await self._see_through(front, search, id)

    async def _see_through(self, front: Front, search: Search, id: str) -> Verdict:
        store = front.store
        await search.judge_now(id)
        if (row := store.row(id))["state"] != "judged":
            raise InfrastructureError(f"it was stored as {id}, but could not be judged: {row['message']}")
        if self._confirms and unconfirmed(store.holders[BEST]):
            await front.contest.settle()
            if store.was_cut_short(id):  # its tuned form fell, so it is owed a check of its own
                await front.contest.rank(front.contest.again(store.attempt(id)), thorough=True)
                await front.contest.settle()
        return _verdict(store, search.director, store.attempt(id), store.attempt(store.row(id)["tuned"] or id))

    def _is_over(self, store: Store, id: str) -> bool:
        row, best = store.row(id), store.holders[BEST]
        owed = self._confirms and best.id in (id, row["tuned"]) and unconfirmed(best)
        return row["state"] not in ("pending", "skipped") and not store.was_cut_short(id) and not owed

    async def try_out(self, source: str, profile: bool, task: str | None, device: str | None) -> dict[str, Any]:
        front = await self._host.front(self._scope(task, device))
        source = without_loaders(source)
        m, language = await front.contest.try_out(source, profile), front.store.language_of(source)
        attempt = Attempt("", source, "", m, language=language, device=front.device.kind)
        over = m.versus.get(BEST)
        more = {"bottleneck": _bottleneck(front.search_in(language).director, attempt), "best": _best(front.store)}
        return figures(m) | more | {"over_the_best": over and dataclasses.asdict(over)}


def _not_judged(store: Store, row: dict[str, Any]) -> str:
    twin = row["state"] == "duplicate" and store.twin_of(row["source"])
    return _known(store.row(twin)) if twin else str(row["message"])


def _known(twin: dict[str, Any]) -> str:
    outcome = f"ran at {twin['speedup']:.2f}x the baseline" if twin["speedup"] else f"was judged {twin['reason']}"
    return f"the same code as {twin['id']}" + (f", which {outcome}" if twin["state"] == "judged" else "")


def _best(store: Store) -> dict[str, Any]:
    return dataclasses.asdict(Best.of(store.holders[BEST]))


def _bottleneck(director: Director, attempt: Attempt) -> dict[str, str] | None:
    found = director.experience.bottleneck(director.problem, attempt)
    return found._asdict() if found else None


def _verdict(store: Store, director: Director, told: Attempt, ranked: Attempt) -> Verdict:
    titles = [title for title, holder in store.holders.items() if holder.id == ranked.id]
    tuned = {"id": ranked.id, "note": ranked.note} | figures(ranked.measurement) if ranked.id != told.id else None
    return Verdict(
        **figures(told.measurement),
        id=told.id,
        depth=told.measurement.depth.value,
        elite=any(title != BEST for title in titles),
        new_best=BEST in titles,
        tuned=tuned,
        points=director.experience.points(told.id),
        over_the_best=dataclasses.asdict(over) if (over := store.lead(ranked.id)) else None,
        bottleneck=_bottleneck(director, ranked),
        best=_best(store),
    )
