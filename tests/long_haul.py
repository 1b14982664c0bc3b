"""A scripted LLM and a replayed device for campaigns of any length. Neither keeps what it is sent."""

import collections
import itertools
import math
import random
import re
import zlib

from device_agents.languages import languages_in
from tests.command import fenced
from tests.forecast_trial import sure_of
from tests.replayed_device import ReplayedDevice, kernel

TINY = kernel(5)
_WORDS = re.findall(r"\w+", "tile unroll prefetch stream fuse split pack align hoist block rows lanes threads stores")
_BODIES = (
    "",
    "\n#pragma omp parallel for\nfor (int k = 0; k < 2; k++) {}\n",
    "\n#pragma omp parallel for schedule(dynamic)\nfor (int k = 0; k < 2; k++) {}\n",
    "\n#pragma omp simd\nfor (int k = 0; k < 2; k++) {}\n",
    " float scratch[64]; scratch[0] = 0;",
)
_SERIAL = re.compile(r"\bserial_(\d+)\b")


def serial_of(text):
    found = _SERIAL.search(text)
    return found and int(found[1])


def variant(source, serial):
    """Its C++ is new, so that nothing which was learnt of another kernel can be used again."""
    opening = re.search(r'extern "C"[^{;]*\{', source).end()
    return f"{source[:opening]} int serial_{serial} = 0;{_BODIES[serial % len(_BODIES)]}{source[opening:]}"


class Author:
    """Answers every kind of prompt, and numbers each reply. A share of them, `mishaps`, is of no use or fails.

    Mishaps come in turn, so that a short run has each kind however its calls interleave.
    """

    def __init__(self, sources=(TINY,), mishaps=0.0, templates=0.0):
        self._sources, self._mishaps, self._serials = sources, mishaps, itertools.count(1)
        self._templates, self.sent = templates, 0
        self._kernels, self._latest = itertools.count(1), sources[0]

    def __call__(self, operation, messages):
        self.sent = serial = next(self._serials)
        return f"{self._reply(operation, serial, random.Random(serial))}\n\nReply {serial}."

    def _reply(self, operation, serial, rng):
        def words():
            return " ".join(rng.sample(_WORDS, 5))

        if operation == "forecast":
            return sure_of(rng.randrange(2, 6))
        if operation == "guidance":
            return f"Summary: another emphasis\nStrategies: First {words()}, and then {words()}."
        if operation == "plans":
            return "\n".join(f"Idea (1.{rng.randrange(1, 9)}x): {words()}" for _ in range(3))

        source, number = variant(self._sources[serial % len(self._sources)], serial), next(self._kernels)
        mishap = int(number * self._mishaps)
        match mishap % 3 if mishap > int((number - 1) * self._mishaps) else None:
            case 0:
                return "I would rather not."
            case 1:
                return fenced(self._latest + "# the same again\n")
            case 2:
                source += f"FAILS = '{rng.choice(['compile_error', 'wrong_result', 'crash', 'timeout'])}'\n"
        if rng.random() < self._templates:
            source += f'PARAMS = {{"TILE": 1}}\nCHOICES = {{"TILE": {[1, *sorted(rng.sample(range(2, 99), 9))]}}}\n'
        self._latest = source
        return fenced(source).replace("a change", words(), 1)


class SteadyDevice(ReplayedDevice):
    """Later kernels tend to be faster, so that titles change hands from the first hour to the last."""

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.jobs = collections.deque(maxlen=0)

    def _ms(self, task, source, depth):
        if not languages_in(source):
            return super()._ms(task, source, depth)
        luck = 1 + 0.5 * zlib.crc32(source.encode()) / 2**32
        return 9 * luck / math.log(9 + (serial_of(source) or 0))
