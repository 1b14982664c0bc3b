"""Choose parents, mates and target cells. docs/selection.md describes the strategies."""

from archive.selection.selector import DEFAULT_FOR_PARAMETERS, STRATEGIES, Choice, Selector
from archive.selection.weights import choose_parent, structure_of

__all__ = ["DEFAULT_FOR_PARAMETERS", "STRATEGIES", "Choice", "Selector", "choose_parent", "structure_of"]
