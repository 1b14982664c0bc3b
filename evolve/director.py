"""Decide what to ask next, and make use of each reply. A model and `ask` get their prompts from here alike."""

import collections
import dataclasses
import random
from collections.abc import Callable, Sequence

from archive.lessons import LessonBook
from archive.records import BEST, Attempt, Call, Proposal, Question
from archive.selection import Choice, Selector, choose_parent
from archive.selection.weights import speed
from archive.store import Store
from device_agents.languages import LANGUAGES, languages_in
from device_agents.records import InputError, Problem
from evolve.config import SearchConfig
from evolve.contest import OUR_OWN
from evolve.engine import Engine
from evolve.experience import Experience
from mutators import prompts
from mutators.bandit import Bandit
from mutators.own_code import read_marked_reply
from mutators.replies import read_reply

MUTATORS = ("mutation", "crossover", "repair", "port")
KERNEL_KINDS = ("mutate", "rewrite", "crossover", "plan", "repair", "port")
KINDS = (*KERNEL_KINDS, "plans", "guidance", "forecast")
MODEL, DESK = "model", "desk"  # who answers: a configured model, or whoever calls `ask`

_SHARES = {"mutate": 0.45, "rewrite": 0.2, "crossover": 0.15, "plan": 0.2}  # with the bandit off
_PORT_SHARE = 0.3  # while another language has a winner that has not been carried over
_REPAIRS_IN_A_ROW = 2
_PLATEAU = 12  # answers in a row that won nothing, after which an empty backlog is worth a call of its own
_WORTHY_MATE = 0.6  # of the first parent's speed
_WORTHY_SEED = 0.85  # of the fastest parent's speed
_SHORT_CHARS = 30_000
_FRESH = 3  # answers
_REMEMBERED = 200  # attempts and replies that a new process learns from again
_LACKING = {
    "crossover": "a crossover needs two elites that differ, and there are not two yet",
    "plan": "there is no open plan; ask for some with --kind plans",
    "port": "there is no elite in another language to port",
}

CostOf = Callable[[str, int, int, float | None], float]


def _is_written(attempt: Attempt) -> bool:
    return attempt.mutator not in OUR_OWN or attempt.operator == "tuning"


class Director:
    """For one task, device and language. `cost_of` prices a model's call; with none, only `ask` is served."""

    def __init__(
        self, problem: Problem, store: Store, settings: SearchConfig, lessons: LessonBook | None, rng: random.Random,
        cost_of: CostOf | None = None,
    ) -> None:  # fmt: skip
        self.problem, self._store, self._settings, self._rng, self.cost_of = problem, store, settings, rng, cost_of
        self._language = language = problem.language
        if problem.task.harness:  # guidance is about kernels, and is not in the prompts for a user's own code
            settings = settings.model_copy(update={"guidance": False})
        self.experience = Experience(store, language, settings, lessons)
        self._ported = store.dialogue.ported(language)
        self._selector = Selector(settings.selection, store.grid.shape, rng, settings.islands)
        self._bandits = {MODEL: Bandit(rng), DESK: Bandit(rng)}  # what a told answer cost is not known
        for attempt in {
            each.id: each for each in (*store.elites(language), *store.recent(_REMEMBERED, language))
        }.values():
            self.observe(attempt)
        answers = store.dialogue.answers(_REMEMBERED, language)
        self._barren = 0
        self._written_off = collections.deque((a.id for a in answers if a.state == "skipped"), maxlen=_REMEMBERED)
        self._has_written = len(answers) == _REMEMBERED
        for a in answers:
            if a.reason == "ok" and not self._has_written:
                self._has_written = True
            elif a.state != "pending":
                self._reward(
                    self._arm_of(a.id), a.model, a.told, a.reward or 0.0, (a.tokens_in, a.tokens_out, a.cost_usd)
                )

    def for_a_model(self, models: Sequence[str], brief: bool) -> tuple[Question, str]:
        """And which of `models` should get it. `brief` leaves out what a short context can do without."""
        if failed := self._store.take_repair(self._language, [MODEL]):
            return self._repair(failed), failed.model if failed.model in models else self._rng.choice(models)
        guide, planner = self.experience.guide, self.experience.planner
        if guide and guide.due():
            return self._guidance(), models[0]
        if planner and self._barren >= _PLATEAU and not planner.has_open():
            self._barren = 0
            return self._plans(), models[0]
        return self._new(MODEL, models, None, brief)

    def for_the_desk(self, kind: str | None) -> Question:
        """Raises InputError if there is nothing to ask of that kind."""
        if kind in (None, "repair"):
            owners = [DESK] if self.cost_of and not kind else [DESK, MODEL]
            if failed := self._store.take_repair(self._language, owners):
                return self._repair(failed)
            if kind:
                raise InputError("no rejected candidate is waiting for a repair")
        if kind == "guidance":
            return self._guidance()
        return self._plans() if kind == "plans" else self._new(DESK, [""], kind, brief=False)[0]

    def _new(self, who: str, models: Sequence[str], kind: str | None, brief: bool) -> tuple[Question, str]:
        store, rng, language = self._store, self._rng, self._language
        best, elites = store.holders[BEST], store.elites(language)
        pool = list(
            {each.id: each for each in (best, *elites, *self._unproven()) if each.language == language}.values()
        )
        if kind in (None, "port") and (donor := self._donor(has_parents=bool(pool) and not kind)):
            self._ported.add(donor.id)
            question = Question("port", "port", (donor.id,), prompts.port_prompt(self.problem, donor), language)
            return question, rng.choice(models)
        choice = self._selector.choose(self._worth_a_call(pool) or [best])
        mate = self._selector.mate(choice.parent, elites if kind else self._worth_a_call(elites))
        kinds = self._kinds(choice.parent, mate, insists=kind is not None)
        if kind and kind not in kinds:
            raise InputError(_LACKING[kind])
        arms = [(each, model) for each in ([kind] if kind else kinds) for model in models]
        if self._settings.bandit:
            kind, model = self._bandits[who].choose(arms)
        else:
            kind, model = rng.choices(arms, [_SHARES[each] for each, _ in arms])[0]
        return self._about(kind, choice, mate, brief), model

    def _unproven(self) -> list[Attempt]:
        """Recent answers that seemed ahead of the best, by too little to prove. Small gains add up through them."""
        store, answers = self._store, self._store.dialogue.answers(_FRESH, self._language)
        ids = (each.tuned or each.id for each in answers if each.reason == "ok")
        return [store.attempt(id) for id in ids if (lead := store.lead(id)) and lead.value >= 1]

    def _worth_a_call(self, pool: list[Attempt]) -> list[Attempt]:
        """A seed that a model has left far behind holds its cell only because nothing else has been there."""
        top = max(map(speed, pool), default=0.0)
        return [each for each in pool if _is_written(each) or speed(each) >= _WORTHY_SEED * top]

    def _kinds(self, parent: Attempt, mate: Attempt | None, insists: bool) -> list[str]:
        """A compiler's output is a poor thing to edit, so the first kernel is written afresh."""
        only_seeds = not self._has_written and not self._store.made_by("start") and not self._is_a_starter(parent)
        if not insists and (only_seeds or not parent.measurement.own_kernel):
            return ["rewrite"]
        worthy = mate and (mate.measurement.fitness or 0) >= _WORTHY_MATE * (parent.measurement.fitness or 0)
        planner = self.experience.planner
        possible = {"crossover": mate and (worthy or insists), "plan": planner and planner.has_open()}
        return [kind for kind in _SHARES if possible.get(kind, True)]

    def _is_a_starter(self, attempt: Attempt) -> bool:
        """Or a tuned form of one."""
        while attempt.mutator in ("parameters", "rule") and attempt.parents:
            attempt = self._store.attempt(attempt.parents[0])
        return attempt.mutator == "starter"

    def _about(self, kind: str, choice: Choice, mate: Attempt | None, brief: bool) -> Question:
        problem, grid, experience = self.problem, self._store.grid, self.experience
        plan = experience.planner.choose(self._rng) if kind == "plan" and experience.planner else None
        parent = experience.best_here() if plan else choice.parent
        if kind == "crossover" and mate and speed(mate) > speed(parent):  # edits apply to the first
            parent, mate, choice = mate, parent, choice._replace(target=mate.cell or (), hints=[])
        news, guidance = experience.brief(problem, parent, self._rng)
        news = dataclasses.replace(news, from_the_user=self._store.hints())
        if plan:
            news = dataclasses.replace(news, plan=plan.text, buggy_tries=plan.failures)
        elif parent.cell is not None and self._has_written:
            hints = [grid.hint(axis, direction, parent.cell, self._language) for axis, direction in choice.hints]
            upward = choice.target > parent.cell and not hints
            target = grid.describe(choice.target, self._language, parent.cell) if upward else ""
            news = dataclasses.replace(news, target=target, hints=list(filter(None, hints)))
        if brief:
            news, guidance = dataclasses.replace(news, lessons=(), points=(), guidance="", tries=news.tries[-3:]), None
        if kind == "crossover" and mate:
            parents: tuple[str, ...] = (parent.id, mate.id)
            messages = prompts.crossover_prompt(problem, parent, mate, news)
        else:
            best = None if brief else self._store.holders[BEST]
            parents, messages = (parent.id,), prompts.mutation_prompt(problem, kind, parent, news, best=best)
        mutator, number = "crossover" if kind == "crossover" else "mutation", plan.number if plan else None
        return Question(kind, mutator, parents, messages, self._language, number, guidance, choice.island)

    def _donor(self, has_parents: bool) -> Attempt | None:
        """A winner in another language. With no parent in this one, even a winner that was tried before will do."""
        donors = [each for each in self._store.winners(1) if each.language != self._language]
        fresh = [each for each in donors if each.id not in self._ported]
        if has_parents:
            return choose_parent(fresh, self._rng) if fresh and self._rng.random() < _PORT_SHARE else None
        return choose_parent(fresh or donors, self._rng) if donors else None

    def _repair(self, failed: Attempt) -> Question:
        """It stays on the account of the plan and the guidance that led to the failure."""
        asked = self._store.dialogue.call(failed.call).question if failed.call else None
        messages = prompts.repair_prompt(self.problem, failed)
        plan, guidance = (asked.plan, asked.guidance) if asked else (None, None)
        return Question("repair", "repair", (failed.id,), messages, self._language, plan, guidance, failed.island)

    def _guidance(self) -> Question:
        if not (guide := self.experience.guide):
            raise InputError("guidance is turned off, by search.guidance")
        answers = [each for each in self._store.dialogue.answers(12, self._language) if each.state == "judged"]
        number, messages = guide.prompt(self.problem, [self._store.attempt(each.id) for each in answers])
        return Question("guidance", "", (), messages, self._language, guidance=number)

    def _plans(self) -> Question:
        if not (planner := self.experience.planner):
            raise InputError("plans are turned off, by search.plans")
        best = self.experience.best_here()
        found = self.experience.bottleneck(self.problem, best)
        messages = planner.prompt(
            self.problem, best, self.experience.tries(), found and f"{found.name}: {found.finding}"
        )
        return Question("plans", "", (best.id,), messages, self._language)

    def put_back(self, question: Question) -> None:
        """It could not be sent just now."""
        self.experience.give_up(question)
        if question.kind == "repair":
            self._store.owe_repair(question.parents[0], MODEL)

    def note_refusal(self, question: Question, model: str) -> None:
        """It counts against the model as a call that brought nothing."""
        self.experience.give_up(question)
        tokens = sum(len(message["content"]) for message in question.messages) // 3
        self._reward(question.kind, model, False, 0.0, (tokens, 0, None))

    def read_advice(self, number: int, call: Call) -> tuple[bool, str]:
        """Use a reply about plans or guidance. Returns whether it changed anything, and a line on what."""
        question, planner, guide = call.question, self.experience.planner, self.experience.guide
        self._store.dialogue.mark_read(number)
        if question.kind == "plans" and planner:
            changed = planner.absorb(call.reply, question.parents[0])
            return changed > 0, f"plans added or changed: {changed}"
        if question.kind == "guidance" and guide and question.guidance is not None:
            variant = guide.absorb(question.guidance, call.reply)
            return (False, variant) if isinstance(variant, str) else (True, variant.note)
        return False, f"search.{question.kind} is turned off"

    async def read_kernel(self, number: int, call: Call, engine: Engine) -> str:
        """Store what a reply proposes, and return its id. It is pending, a duplicate or unparsable."""
        store, question = self._store, call.question
        parent = store.attempt(question.parents[0]).source
        compute = engine.compute_briefly if len(call.reply) + len(parent) < _SHORT_CHARS else engine.compute
        if harness := self.problem.task.harness:
            reading = await compute(read_marked_reply, call.reply, parent, harness, call.truncated)
        else:
            reading = await compute(read_reply, call.reply, parent, call.truncated)
        missing = reading.complaint or "the reply holds no candidate"
        complaint = missing if reading.source is None else None if harness else self._wrong_language(reading.source)
        source = reading.source or ""
        proposal = Proposal(source, question.mutator, question.parents, reading.note, question.kind, question.island)
        id = store.propose_reply(proposal, number, call.model, complaint)
        if self.experience.planner and not complaint:
            self.experience.planner.absorb(call.reply, id)
        if not store.pending(id):
            self.experience.give_up(question)
            self._reward_call(id, call, 0.0)
        return id

    def _wrong_language(self, source: str) -> str | None:
        if others := [LANGUAGES[name].label for name in languages_in(source) if name != self._language]:
            return f"the file uses {' and '.join(others)}; write it in {LANGUAGES[self._language].label} alone"
        return None

    def observe(self, attempt: Attempt) -> None:
        self._selector.observe(attempt, self._store.attempt(attempt.parents[0]) if attempt.parents else None)

    def learn(self, attempt: Attempt, ranked: Attempt) -> None:
        """Note a verdict. `ranked` is the attempt, or its tuned form."""
        call = self._store.dialogue.call(attempt.call) if attempt.call else None
        if call:
            self._barren = 0 if ranked.reward else self._barren + 1
            if attempt.id in self._written_off:
                self._bandits[MODEL].credit((self._arm_of(attempt.id), call.model), ranked.reward)
            elif self._has_written or not attempt.measurement.accepted:  # the first kernel's gain is no arm's merit
                self._reward_call(attempt.id, call, ranked.reward)
            self._has_written |= attempt.measurement.accepted
        self._selector.observe(ranked, self._store.attempt(attempt.parents[0]) if attempt.parents else None)
        self.experience.learn(self.problem, call.question if call else None, attempt, ranked)
        self._owe_repair(attempt, call)

    def note_skip(self, id: str) -> None:
        """A gate has skipped it, so for now its call has cost something and brought nothing."""
        if id not in self._written_off and (number := self._store.row(id)["llm_call"]):
            self._written_off.append(id)
            call = self._store.dialogue.call(number)
            self.experience.give_up(call.question)
            self._reward_call(id, call, 0.0)

    def retract(self, fallen: Attempt) -> None:
        """It was accepted, and has failed a later check."""
        author = self._store.untuned(fallen)
        call = self._store.dialogue.call(author.call) if author.call else None
        self.experience.retract(self.problem, call.question if call else None, author, fallen)
        self._owe_repair(author, call)

    def _owe_repair(self, attempt: Attempt, call: Call | None) -> None:
        worth_mending = attempt.mutator in (*MUTATORS, "start", "migration") and not attempt.measurement.accepted
        if worth_mending and self._repairs_behind(attempt) < _REPAIRS_IN_A_ROW:
            self._store.owe_repair(attempt.id, DESK if call and call.question.id else MODEL)

    def _repairs_behind(self, attempt: Attempt) -> int:
        return 1 + self._repairs_behind(self._store.attempt(attempt.parents[0])) if attempt.mutator == "repair" else 0

    def _arm_of(self, id: str) -> str:
        """What a repair or a retry costs and wins goes to the kind of prompt that made it necessary."""
        first = self._store.unrepaired(id)
        if first["operator"] == "retry":
            return "mutate" if first["mutator"] == "mutation" else str(first["mutator"])
        return str(first["operator"])

    def _reward_call(self, id: str, call: Call, reward: float) -> None:
        usage = (call.tokens_in, call.tokens_out, call.cost_usd)
        self._reward(self._arm_of(id), call.model, call.question.id is not None, reward, usage)

    def _reward(
        self, kind: str, model: str, told: bool, reward: float, usage: tuple[int | None, int | None, float | None]
    ) -> None:
        if kind in _SHARES and told:
            self._bandits[DESK].observe((kind, ""), reward, 1.0)
        elif kind in _SHARES and self.cost_of:
            self._bandits[MODEL].observe(
                (kind, model), reward, self.cost_of(model, usage[0] or 0, usage[1] or 0, usage[2])
            )
