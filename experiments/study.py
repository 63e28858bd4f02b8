"""The experiments' shared driver: groups of runs, their rows, and the command line."""

import dataclasses
import functools
import inspect
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from conformae_jax.cli import flags
from conformae_jax.cli.common import GraphSource
from conformae_jax.cli.main import run_and_report_errors, set_up_process
from conformae_jax.config.settings import Config
from conformae_jax.data.options import Dialect, SplitOptions
from conformae_jax.errors import InputError
from conformae_jax.io import files
from conformae_jax.sweeps.comparison import ARMS
from conformae_jax.sweeps.sweep import Row, Run, Shard, Sweep, describe_runs
from experiments.measures import OBJECT_RANKS, Measures
from experiments.options import Axes, Output

_AXIS_BY_SETTING = {"method": "arms", "concept_prior": "arms", "scorer": "scorers", "rank": "ranks"}


@dataclasses.dataclass
class RunGroup:
    """The runs of one configuration over seeds: one line of a table.

    Attributes:
      arm: One of `comparison.ARMS`.
      variant: What the experiment varies, in words; empty for the link-prediction runs.
      runs: One for each seed.
      rows: Those of the finished runs, after `Study.collect_rows`.
      num_diverged: The number of runs that diverged.
    """

    arm: str
    scorer: str
    rank: int
    variant: str
    runs: list[Run]
    rows: list[Row] = dataclasses.field(default_factory=list)
    num_diverged: int = 0


@dataclasses.dataclass
class Study:
    """A graph, the flags, and the store of rows that all experiments share."""

    data: str
    sweep: Sweep
    config: Config
    axes: Axes
    output: Output
    shard: Shard

    @functools.cached_property
    def measures(self) -> Measures:
        """The extra fields that each run's row stores."""
        return Measures.from_graph(self.data, self.sweep.graph)

    def iter_models(self) -> Iterator[tuple[str, int]]:
        """Yields the scorers and ranks of the experiments other than link prediction."""
        return itertools.product(self.axes.study_scorers, self.axes.study_ranks)

    def make_group(
        self, arm: str, scorer: str, rank: int, variant: str = "", seeds: int = 0, **changes: Any
    ) -> RunGroup:
        """Returns an arm over `seeds` seeds, by default `--study_seeds`.

        The default arm keeps its own settings: it inherits only `scorer`, `rank`, `seed`, `dtype`
        and `train_fraction`.
        """
        config = self._build_config(arm, scorer, rank, changes)
        runs = [
            Run(config.replace(seed=config.seed + offset))
            for offset in range(seeds or self.axes.study_seeds)
        ]
        group = RunGroup(arm, scorer, rank, variant, runs)
        unchanged = Run(self._build_config(arm, scorer, rank, {}))
        if self.sweep.resolve_settings(runs[0]) == self.sweep.resolve_settings(unchanged):
            self._request_shared_extras(group)
        return group

    def make_groups(
        self, scorer: str, rank: int, variant: str = "", **changes: Any
    ) -> list[RunGroup]:
        """Returns a group for each of `--arms`."""
        return [self.make_group(arm, scorer, rank, variant, **changes) for arm in self.axes.arms]

    def make_link_prediction_groups(self) -> list[RunGroup]:
        """Returns a group for each scorer, rank and arm."""
        models = itertools.product(self.axes.scorers, self.axes.ranks)
        return [group for x in models for group in self.make_groups(*x, seeds=self.axes.seeds)]

    def collect_rows(self, groups: list[RunGroup]) -> list[RunGroup]:
        """Trains the pending runs, if the flags allow it, and sets each group's `rows`."""
        runs = [run for group in groups for run in group.runs]
        if self.output.dry_run:
            pending = self.sweep.find_pending(runs, self.shard)
            print(*describe_runs([self.sweep.resolve_settings(run) for run in pending]), sep="\n")
            print(f"{len(pending)} runs to train.")
        elif self.output.train:
            self.sweep.train_pending(runs, self.shard, self.measures)
        all_rows = iter(self.sweep.find_rows(runs))
        for group in groups:
            rows = [row for row in itertools.islice(all_rows, len(group.runs)) if row]
            group.rows = [row for row in rows if "diverged" not in row]
            group.num_diverged = len(rows) - len(group.rows)
        return groups

    def write_output(self, name: str, content: bytes) -> None:
        """Writes a table or figure atomically, except with `--dry_run`."""
        if not self.output.dry_run:
            self.sweep.claim_directory()
            directory = self.sweep.directory / self.output.name
            directory.mkdir(parents=True, exist_ok=True)
            with self.sweep.lock_directory(), files.write_atomically(directory / name) as path:
                path.write_bytes(content)

    def _build_config(self, arm: str, scorer: str, rank: int, changes: dict[str, Any]) -> Config:
        config = self.config.replace(scorer=scorer, rank=rank, **ARMS[arm] | changes)
        if arm == "default":
            names = ("scorer", "rank", "seed", "dtype", "train_fraction")
            kept = {name: getattr(config, name) for name in names}
            config = Config(
                epochs=self.axes.default_epochs, listwise=False, num_associations=0, **kept
            )
        return config.replace(progress=False)

    def _request_shared_extras(self, group: RunGroup) -> None:
        """Requests the extras that other experiments need, so that a shared run trains once."""
        if group.arm == "baseline" and (group.scorer, group.rank) in self.iter_models():
            request_extra(group, self.measures.embedding_scores, self.axes.study_seeds)
        if (group.scorer, group.rank) == next(self.iter_models()):
            request_extra(group, OBJECT_RANKS)
            if group.arm not in ("baseline", "random"):
                request_extra(group, self.measures.examples)


def request_extra(group: RunGroup, extra: str, seeds: int = 1) -> RunGroup:
    """Requires the field `extra` in the rows of the group's first `seeds` runs."""
    group.runs[:seeds] = [Run(run.config, (*run.extras, extra)) for run in group.runs[:seeds]]
    return group


def main(experiment: Callable[[Study], str], argv: Sequence[str] | None = None) -> int:
    """Runs `experiment`, prints the Markdown that it returns, and saves it as `<module>.md`."""
    program = Path(inspect.getfile(experiment)).stem

    def run_command(
        source: GraphSource,
        output: Output,
        shard: Shard,
        axes: Axes,
        config: Config,
        dialect: Dialect,
        split: SplitOptions,
    ) -> None:
        for name, axis in _AXIS_BY_SETTING.items():
            if getattr(config, name) != getattr(Config(), name):
                raise InputError(f"An experiment sets --{name} itself. Give --{axis}.")
        sweep = Sweep(source.load_graph(dialect, split), files.parse_directory_path(output.out))
        study = Study(Path(source.data).name.lower(), sweep, config, axes, output, shard)
        text = experiment(study)
        study.write_output(f"{program}.md", text.encode())
        if not output.dry_run:
            print(text, end="")

    return run_program(program, run_command, experiment.__doc__, argv)


def run_program(
    program: str, run_command: Callable[..., None], summary: str | None, argv: Sequence[str] | None
) -> int:
    """Parses the flags of `run_command`'s option dataclasses, calls it, and returns the status."""
    if argv is None:
        set_up_process()
        logging.getLogger("conformae_jax.pipeline.fitting").setLevel(logging.WARNING)
    arguments = list(sys.argv if argv is None else [program, *argv])
    if {"-h", "--help"}.intersection(arguments):
        print(summary, flags.format_help(run_command), sep="\n\n")
        return 0
    return run_and_report_errors(
        program, lambda: run_command(*flags.parse_flags(run_command, arguments))
    )
