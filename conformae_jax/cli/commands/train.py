"""`conformae train`."""

import dataclasses
from typing import TYPE_CHECKING

from conformae_jax.cli.common import GraphSource, OutputOptions
from conformae_jax.cli.printing import print_concepts, print_metrics, print_table
from conformae_jax.config.settings import Config, format_flags
from conformae_jax.data.options import Dialect, SplitOptions, define_option
from conformae_jax.errors import InputError

if TYPE_CHECKING:
    from conformae_jax.model import Model

_NUM_CONCEPTS, _NUM_LINKS = 8, 5


@dataclasses.dataclass(frozen=True)
class HostOptions:
    """The distributed runtime's settings. Each host runs the same command."""

    distributed: bool = define_option(False, "Join the other hosts of a Slurm job or a TPU pod.")
    coordinator: str | None = define_option(None, "Otherwise: the first host's host:port.")
    num_processes: int | None = define_option(None, "With --coordinator: the number of hosts.")
    process_id: int | None = define_option(None, "With --coordinator: this host's index, from 0.")

    def __post_init__(self) -> None:
        is_set = [x is not None for x in (self.coordinator, self.num_processes, self.process_id)]
        if any(is_set) and not (all(is_set) and 0 <= self.process_id < self.num_processes):  # type: ignore[operator]
            raise InputError(
                "--coordinator, --num_processes and --process_id must all be set, with "
                "0 <= process_id < num_processes."
            )

    def initialize_cluster(self) -> None:
        """Waits for the other hosts, if there are any."""
        import jax

        if self.distributed or self.coordinator:
            try:
                jax.distributed.initialize(self.coordinator, self.num_processes, self.process_id)
            except ValueError as error:
                raise InputError(
                    f"--distributed found no cluster ({error}). Give --coordinator."
                ) from error


def run_command(
    source: GraphSource,
    output: OutputOptions,
    config: Config,
    dialect: Dialect,
    split: SplitOptions,
    hosts: HostOptions,
) -> None:
    """Trains, and shows the metrics, the largest concepts and a few predicted links."""
    graph = source.load_graph(dialect, split, allow_unsplit=bool(config.train_on_all))
    hosts.initialize_cluster()
    import jax

    from conformae_jax.pipeline.fitting import fit

    source_flags = format_flags(source.resolve_paths(), dialect, split)
    model = fit(graph, config, out=output.out, source_flags=source_flags)
    if jax.process_index() == 0:
        if not {"valid", "test"} & model.metrics.keys():
            print("There are no metrics: no triple was held out from training.\n")
        print_metrics(model.metrics)
        if model.roles is not None:
            print_concepts(
                model, [("role", x) for x in model.concepts()[:_NUM_CONCEPTS]], member_count=3
            )
        _print_sample_links(model)
        print(f"The run is in {output.out}. Open its report.html in a browser.")


def _print_sample_links(model: "Model") -> None:
    """Prints the best links that the calibration came across, so that no program is compiled."""
    from conformae_jax.inference.discovery.listing import select_stored_links

    names, relations = model.graph.readable_names, model.relations
    triples, probabilities = select_stored_links(model, _NUM_LINKS)
    rows = [
        [names[s], relations[r], names[o], f"{probability:.2f}"]
        for (s, r, o), probability in zip(triples.tolist(), probabilities, strict=True)
    ]
    if rows:
        print("Likely links from a sample; `conformae discover` finds the likeliest.")
        print_table(["subject", "relation", "predicted object", "probability"], rows)
