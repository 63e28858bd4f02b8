"""The built-in scorers by name. It imports no JAX, as `--help` lists them."""

from typing import NamedTuple


class ScorerEntry(NamedTuple):
    """What the settings and the estimates know of a scorer.

    Attributes:
      class_path: Its class, as `module:name`.
      width_factor: The width of an entity's row, as a multiple of the rank.
      has_core: Whether it has a core tensor of `rank**3` weights, and so takes a `dropout`.
      is_distance: Whether its score is a negative distance, and so nonlinear.
    """

    class_path: str
    width_factor: int = 1
    has_core: bool = False
    is_distance: bool = False


SCORERS = {
    "complex": ScorerEntry("conformae_jax.scorers.factorizations:ComplEx", width_factor=2),
    "distmult": ScorerEntry("conformae_jax.scorers.factorizations:DistMult"),
    "cp": ScorerEntry("conformae_jax.scorers.factorizations:CP", width_factor=2),
    "tucker": ScorerEntry("conformae_jax.scorers.tucker:TuckER", has_core=True),
    "transe": ScorerEntry("conformae_jax.scorers.distances:TransE", is_distance=True),
    "rotate": ScorerEntry(
        "conformae_jax.scorers.distances:RotatE", width_factor=2, is_distance=True
    ),
}
