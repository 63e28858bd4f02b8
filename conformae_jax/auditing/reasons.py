"""The evidence for a missing link and against a fact, in words."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from conformae_jax.auditing.neighborhoods import Neighborhoods
from conformae_jax.data.edges import SIDES, build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.data.queries import convert_to_triples

# An entity misfits if less than this fraction of the entities like it have the relation.
_MAX_MISFIT_FRACTION = 0.05
# A direction is functional if this fraction of its queries have exactly one answer.
_MIN_FUNCTIONALITY = 0.8


class Evidence:
    """Describes triples by the other facts of a graph.

    Args:
      graph: The labels.
      neighborhoods: Of all the facts.
      roles: int `[num_entities]`, or None if the model has no concepts.
      get_role_names: Called at most once, if a reason names a role.
    """

    def __init__(
        self,
        graph: Graph,
        neighborhoods: Neighborhoods,
        roles: np.ndarray | None,
        get_role_names: Callable[[], Mapping[int, str]],
    ) -> None:
        self._names, self._neighborhoods = graph.readable_names, neighborhoods
        self._roles, self._get_role_names = roles, functools.cache(get_role_names)
        self._by_direction = neighborhoods.answer_counts.tocsc()
        self._get_statistics = functools.cache(self._compute_statistics)

    def find_best_path(self, triple: np.ndarray) -> np.ndarray:
        """Returns the facts `[n, 3]` of a path from the triple's subject to its object, if any.

        It is another fact between them, or else two through the entity of the lowest degree.
        """
        graph = self._neighborhoods
        paths = graph.match_paths(triple[None], max_length=len(graph.edges))
        if not len(paths.rows):
            return np.zeros((0, 3), np.int32)
        best = np.where(paths.second < 0, 0, graph.degrees[graph.edges[paths.first, 2]]).argmin()
        positions = np.array([paths.first[best], paths.second[best]])
        return convert_to_triples(graph.edges[positions[positions >= 0]])

    def list_reasons(self, facts: np.ndarray) -> list[tuple[str, ...]]:
        """Returns one or more reasons to doubt each of `facts [n, 3]`, as "kind: detail"."""
        edges = build_edges(facts).reshape(2, -1, 3)
        fits = [np.exp(self._neighborhoods.compute_fits(side)[1]) for side in edges]
        results = []
        for row, fact in enumerate(facts):
            ends = [self._describe_end(edges[i, row], fits[i][row]) for i in range(2)]
            reasons = sorted(filter(None, ends))
            if fact[0] == fact[2]:
                reasons.append("self loop: the subject is also the object")
            elif not len(self.find_best_path(fact)):
                reasons.append("no supporting path: no other fact, or pair of facts, joins the two")
            results.append(tuple(reasons) or ("weak support: no single cause stands out",))
        return results

    def _describe_end(self, edge: np.ndarray, fit: float) -> str | None:
        """Returns the misfit or the conflict of the edge's entity, if it has one."""
        entity, direction, answer = edge.tolist()
        name, answer_side, side = self._names[entity], *np.roll(SIDES, direction % 2)
        functionality, role_counts, role_sizes = self._get_statistics(direction)
        answers = self._neighborhoods.list_answers(entity, direction)
        if len(rivals := answers[answers != answer]):
            if functionality < _MIN_FUNCTIONALITY:
                return None
            return (
                f"conflict: {name} also has the {answer_side} {self._names[rivals[0]]}, and "
                f"{functionality:.0%} of the relation's {side}s have only one"
            )
        if self._roles is not None:
            role = self._roles[entity]
            count, size = role_counts[role] - 1, role_sizes[role] - 1
            if count < _MAX_MISFIT_FRACTION * size:
                return (
                    f"concept misfit: {name} is in '{self._get_role_names()[role]}', of whose "
                    f"{size:,} other members {count:,} are {side}s of the relation"
                )
        if fit < _MAX_MISFIT_FRACTION:
            return f"concept misfit: entities like {name} are rarely {side}s of the relation"
        return None

    def _compute_statistics(self, direction: int) -> tuple[float, np.ndarray, np.ndarray]:
        """Returns its functionality, and by role the entities that have it and all entities."""
        column = self._by_direction[:, [direction]]
        roles = np.zeros(len(self._names), int) if self._roles is None else self._roles
        sizes = np.bincount(roles)
        counts = np.bincount(roles[column.indices], minlength=len(sizes))
        return float(np.mean(column.data == 1)), counts, sizes
