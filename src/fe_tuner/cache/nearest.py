"""Finds the recipes that won at the nearest tuned sizes of a layer."""

from ..hardware import Platform
from ..ops import Computation
from ..ops.family import distance, family_of
from ..program import Recipe
from .choose import withdrawn_kernel
from .entry import Entry
from .index import members
from .store import Store

_MOST_READ, _MOST_RECIPES = 24, 4
_DEEP_IS_NEARER = 3.0  # times, since a deep search's winner is likelier to be worth borrowing


def nearest_entries(store: Store, graph: Computation, platform: Platform) -> list[Entry]:
    """The entries of the layer's other sizes, the nearest first. Engines' numbers hold only for one platform."""
    if not (found := family_of(graph.problem)):
        return []
    family, own = found
    others = members(store.index(), family).items()
    distances = {key: distance(own, sizes) for key, sizes in others if key != graph.key and len(sizes) == len(own)}
    ranked = []
    for key in sorted(distances, key=distances.__getitem__)[:_MOST_READ]:
        for entry in (file.entry for file in store.files(key) if file.entry):
            if entry.platform == platform and not withdrawn_kernel(entry):
                nearer = _DEEP_IS_NEARER if entry.result.effort.search == "deep" else 1.0
                ranked.append((distances[key] / nearer, entry.result.time_us, entry))
    return [entry for *_, entry in sorted(ranked, key=lambda each: each[:2])]


def nearest_recipes(store: Store, graph: Computation, platform: Platform) -> list[Recipe]:
    """A few distinct recipes, the nearest first."""
    recipes: list[Recipe] = []
    for recipe in (entry.result.recipe for entry in nearest_entries(store, graph, platform)):
        if not any(recipe.is_like(other) for other in recipes):
            recipes.append(recipe)
    return recipes[:_MOST_RECIPES]
