"""What all the fronts of a run, or of a visit to a stopped campaign, share."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from archive.lessons import LessonBook, default_path
from archive.records import Proposal
from archive.store import Store
from archive.summary import Scope
from device_agents.records import Problem, Task
from evolve.config import Config, SearchConfig, SurrogateConfig
from evolve.director import CostOf, Director
from evolve.engine import Engine
from evolve.gates import Gates
from evolve.history import teach_prior, teach_task
from evolve.language_plan import LanguagePlan
from evolve.models import Models
from evolve.pool import Pool
from evolve.tuning_lane import Tuning
from surrogate.learned import Learner

_LESSONS_REST_S = 0.5  # about what one real verdict takes, so only a large farm's are gathered


class Directors:
    """One for each task, device and language, and the book of lessons that they all use."""

    def __init__(self, settings: SearchConfig, say: Callable[[str], None], cost_of: CostOf | None = None) -> None:
        self._settings, self._cost_of = settings, cost_of
        path = settings.lessons if isinstance(settings.lessons, Path) else default_path()
        self._lessons = LessonBook(path, say, _LESSONS_REST_S) if settings.lessons else None
        self._known: dict[tuple[Scope, str], Director] = {}

    def of(self, store: Store, problem: Problem) -> Director:
        if (key := (store.scope, problem.language)) not in self._known:
            seed, tally = self._settings.seed, store.tally
            so_far = tally.outcomes.total(), tally.llm_calls, store.dialogue.handed_out
            rng = random.Random(None if seed is None else f"{seed} {so_far} {key}")
            self._known[key] = Director(problem, store, self._settings, self._lessons, rng, self._cost_of)
        return self._known[key]

    def serve_a_model(self, cost_of: CostOf) -> None:
        self._cost_of = cost_of
        for director in self._known.values():
            director.cost_of = cost_of

    def close(self) -> None:
        if self._lessons:
            self._lessons.close()


class Surrogate:
    """The gates of each task, device and language, and the learned forecaster that they all use."""

    def __init__(self, config: Config, say: Callable[[str], None], gated: bool = True) -> None:
        self._settings = config.surrogate if gated else SurrogateConfig(width=1)
        self._seed, self._say = config.search.seed, say
        self._learner = Learner()
        self._taught: set[str] = set()
        self._known: dict[tuple[Scope, str], Gates] = {}

    def read_priors(self, tasks: Sequence[Task]) -> None:
        """Raises InputError for one that is no campaign."""
        for path in self._settings.priors:
            teach_prior(self._learner, path, {task.id for task in tasks})

    def gates(self, store: Store, problem: Problem) -> Gates:
        if (key := (store.scope, problem.language)) not in self._known:
            if problem.task.id not in self._taught:
                self._taught.add(problem.task.id)
                teach_task(self._learner, store)
            rng = random.Random(None if self._seed is None else f"{self._seed} {store.tally.outcomes.total()} {key}")
            settings = self._settings
            self._known[key] = Gates(store, problem, settings.policy, self._learner, settings.learned, rng, self._say)
        return self._known[key]


@dataclass
class Means:
    """`within_budget` says whether all that is being judged fits in the budget. `tuning` is all that is searched."""

    config: Config
    pool: Pool
    engine: Engine
    directors: Directors
    surrogate: Surrogate
    languages: LanguagePlan
    models: Models | None = None
    starts: tuple[Proposal, ...] = ()
    wake: Callable[[], None] = lambda: None
    within_budget: Callable[[], bool] = lambda: True
    tuning: Tuning | None = None
