"""One task on one kind of device: its baselines, its seeds, its best, and a search in each of its languages."""

import dataclasses
import random
from collections.abc import Callable

from archive.records import BEST, Proposal
from archive.store import Store
from device_agents.baselines import BASELINES, LABELS
from device_agents.languages import LANGUAGES, default_language, languages_in
from device_agents.records import Device, Problem, Task, TaskInfo
from evolve.contest import Contest
from evolve.goals import Goals
from evolve.keyless_lane import KeylessLane
from evolve.lane import Lane
from evolve.means import Means
from evolve.model_lane import ModelLane
from evolve.running import Running
from evolve.search import Search
from evolve.seats import Need
from evolve.tuning_lane import TuningLane
from evolve.upgrades import Upgrades


class Front:
    def __init__(
        self, task: Task, device: Device, info: TaskInfo, store: Store, means: Means,
        say: Callable[["Front", str], None], on_new_best: Callable[["Front"], None],
    ) -> None:  # fmt: skip
        self.task, self.device, self.info, self.store, self._means = task, device, info, store, means
        self.say: Callable[[str], None] = lambda line: say(self, line)
        self._on_new_best = lambda: on_new_best(self)
        self.contest = Contest(
            task, device, store, means.pool, means.engine, means.config.judge, self.say, self._on_new_best
        )
        self.contest.on_fall = lambda attempt: self.search_in(store.language_of(attempt.source)).director.retract(
            attempt
        )
        self.need, self.scope = Need(device.kind, task=task.id), (task.id, device.kind)
        self.searches: dict[str, Search] = {}
        self.running, self.goals = Running(means.wake), Goals(store, means.config.search)
        self.failure: Exception | None = None
        self.ready = False  # its baselines have been timed
        self._upgrades = Upgrades(store, self.contest)
        self._undrawn = [] if means.tuning or task.harness else ["starter", "inductor"]  # the quicker to draw first
        self._seeds: list[Proposal] = []  # until they are handed to their search
        self._placed: set[str] = set()  # the languages whose first proposals have been handed to their search
        seed = means.config.search.seed
        self._rng = random.Random(None if seed is None else f"{seed} {store.tally.outcomes.total()} {self.need}")

    @property
    def seeding(self) -> bool:
        return any(search.running.count("seeds") for search in self.searches.values())

    @property
    def settled_in(self) -> bool:
        """Whether it has its baselines, and has taken up all that earlier runs left."""
        reading = any(search.running.count("stored replies") for search in self.searches.values())
        return self.ready and bool(self._placed) and not reading

    @property
    def owes_a_baseline(self) -> bool:
        """Whether its baseline is on the way, and will take one from the budget."""
        return bool(self.running.count("baseline")) and BEST not in self.store.holders

    def need_of(self, search: Search) -> Need:
        return dataclasses.replace(self.need, languages=frozenset([search.language]))

    def follow_the_pool(self) -> None:
        """Have a search for each language that an agent of its kind runs, since agents may bring new ones."""
        plan = self._means.languages
        devices = [device for _, device in self._means.pool.devices if device.kind == self.device.kind]
        searched = [name for device in devices for name in plan.searched_on(device)]
        others = [name for device in devices for name in sorted(plan.runs(device))]
        if tuning := self._means.tuning:
            searched, others = [self.store.language_of(tuning.template.source)], []
        for name in dict.fromkeys([*searched, *others]):
            self.search_in(name).proposes |= name in searched
        self.follow_the_software()

    def follow_the_software(self) -> None:
        if changes := self._upgrades.notice(self._means.pool.software_on(self.device.kind)):
            self.say(f"the baselines and elites will be measured again, as the software has changed: {changes}")
            self.ready = False
            self._on_new_best()

    @property
    def is_owed_measurements(self) -> bool:
        """After an upgrade. They are made whatever has been spent, since the figures must be true."""
        return bool(self.running.count("upgrade") or self._upgrades.owed())

    def search_in(self, language: str) -> Search:
        if language not in self.searches:
            store, means = self.store, self._means
            problem = Problem(self.task, self.info, self.device, language)
            director, gates = means.directors.of(store, problem), means.surrogate.gates(store, problem)
            lane = self._lane(language)
            self.searches[language] = Search(director, gates, store, self.contest, lane, means, self._rng, self.say)
        return self.searches[language]

    def _lane(self, language: str) -> Lane:
        if tuning := self._means.tuning:
            return TuningLane(self.store, tuning, self._rng)
        return KeylessLane(self.store, self.device, language, self._means.engine, self._rng, self._means.config.search)

    def reap(self) -> None:
        for running in (self.running, *(search.running for search in self.searches.values())):
            running.reap()

    async def cancel(self) -> None:
        for running in (*(search.running for search in self.searches.values()), self.running):
            await running.cancel()

    def open(self) -> None:
        """Begin, or begin again, whatever it still lacks."""
        if not self.ready and not self.running:
            self.running.launch("baseline", self._prepare())
        if self.ready and not self.running.count("upgrade") and self._upgrades.owed():
            self.running.launch("upgrade", self._upgrades.measure_again(self.info.baseline_ms))
        search = self.searches.get(default_language(self.device.backend))
        if search and self._undrawn and not search.running.count("seeds"):
            need = self.need_of(search)
            if self._means.pool.capacity(need):
                search.running.launch("seeds", self._draw_seeds(need))

    async def _prepare(self) -> None:
        info = await self._means.pool.ask(self.need, lambda agent: agent.prepare(self.task, BASELINES))
        self.say(", ".join(f"{LABELS[name]} takes {ms:.4g} ms" for name, ms in info.baseline_ms.items()))
        for warning in info.warnings[len(self.info.warnings) :]:
            self.say(f"warning: {warning}")
        self.info = info
        self.store.record_info(info)
        for search in self.searches.values():
            search.director.problem = dataclasses.replace(search.director.problem, info=info)
        if BEST not in self.store.holders:
            await self.contest.enter_baseline(info.baseline_ms)
        self.running.launch("catching up", self.contest.catch_up(self.store.unchallenged()))
        self.ready = True

    async def _draw_seeds(self, need: Need) -> None:
        while self._undrawn:
            if not self.store.made_by(mutator := self._undrawn[0]):
                seeds, why_not = await self._means.pool.ask(need, lambda a: a.seeds(self.task, mutator == "starter"))
                if not seeds and mutator == "inductor":
                    self.say(f"warning: TorchInductor gave no seed for this task: {why_not}")
                elif why_not:
                    self.say(f"there is no starter kernel for this task: {why_not}")
                self._seeds += [Proposal(source, mutator, note=note) for note, source in seeds]
                self._means.wake()
            self._undrawn.pop(0)

    def supply(self) -> None:
        """Once it is ready, give each new search its model, what an earlier run left, and its seeds."""
        for language, search in self.searches.items():
            if search.model and not self._means.models:
                search.model.dismiss()
                search.model = None
            if search.proposes and self._means.models and search.model is None:
                search.model = ModelLane(
                    search.director, self.store, search.gates, self._means.models, self._means.engine, self.say
                )
            if language not in self._placed:
                self._placed.add(language)
                self._place(search)
                if not self._means.tuning and (calls := self.store.dialogue.unread(language)):
                    search.running.launch("stored replies", search.read_stored_replies(calls))
        while self._seeds:
            search = self.searches[default_language(self.device.backend)]
            if waiting := search.keyless.offer(self._seeds.pop(0)):
                search.backlog.add(waiting)

    def _place(self, search: Search) -> None:
        left = [each for each in self.store.waiting() if each.proposal.mutator != "baseline"]
        if tuning := self._means.tuning:
            left = [each for each in left if tuning.point_of(each.proposal.source)]
        given = [each for each in self._means.starts if self._belongs(each.source, search)]
        for each in (each for each in left if self._belongs(each.proposal.source, search)):
            (search.gates.enter if search.gates.knows(each) else search.backlog.add)(each)
        for each in filter(None, map(search.keyless.offer, given)):
            search.backlog.add(each)
        barren = not (search.backlog or self.store.judged(search.language) or search.keyless.migrants())
        unaided = search.proposes and not search.model and not self._means.tuning
        if barren and unaided and search.language != default_language(self.device.backend):
            label = LANGUAGES[search.language].label
            self.say(f"warning: there is no {label} kernel to start from; give one with --start, or add a model")

    def _belongs(self, source: str, search: Search) -> bool:
        """One that names no language goes to the first search, if its usual one has none."""
        language = self.store.language_of(source)
        if language not in self.searches and not languages_in(source):
            language = next(iter(self.searches))
        return language == search.language
