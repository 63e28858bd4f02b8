"""Directed edges: each triple read from its subject, and again from its object.

An edge is a row `(entity, direction, answer)`, where `direction = 2 * relation + inverse`. Its
first two columns are a query. Training, ranking and the prior all work on edges, so that none of
them has a case for each side.
"""

from typing import Any, TypeVar

Array = TypeVar("Array", bound=Any)

SIDES = ("object", "subject")
"""The side that a query seeks, indexed by `inverse`."""


def encode_direction(relations: Any, is_inverse: Any) -> Any:
    """Returns the direction that seeks the objects of `relations`, or their subjects if inverse."""
    return 2 * relations + is_inverse


def decode_direction(directions: Any) -> tuple[Any, Any]:
    """Returns the relation of each direction, and whether the direction seeks the subject."""
    return directions // 2, directions % 2 == 1


def invert_direction(directions: Any) -> Any:
    """Returns the direction that seeks the other side of the same relation."""
    return directions ^ 1


def build_edges(triples: Array) -> Array:
    """Returns `[2n, 3]`: the edges that seek each object, then those that seek each subject.

    It takes and returns either NumPy or JAX arrays.
    """
    xp = triples.__array_namespace__()
    subjects, relations, objects = triples.T
    forward = xp.stack([subjects, encode_direction(relations, False), objects], axis=1)
    inverse = xp.stack([objects, encode_direction(relations, True), subjects], axis=1)
    return xp.concatenate([forward, inverse])
