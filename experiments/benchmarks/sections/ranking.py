"""Filtered ranking, with a check that every library gives the same ranks."""

import functools
import math
from collections.abc import Iterator

from experiments.benchmarks.harness import Result, Runner
from experiments.benchmarks.tables import Table


def measure_ranking(runner: Runner) -> Iterator[Table]:
    """Ranks the same triples under the same weights."""
    profile, rows = runner.profile, []
    for source in runner.prepare_sources([profile.kernel_graph]).values():
        for rank in profile.ranking_ranks:
            run_job = functools.partial(runner.run_job, source=source, rank=rank)
            sizes = {"count": profile.ranked_triples, "repeats": profile.repeats}
            pytorch = {**sizes, "batch": profile.ranking_batch}
            pykeen = {"count": profile.pykeen_triples, "repeats": 1, "batch": profile.pykeen_batch}
            ours = run_job("ours.time_ranking", **sizes)
            results = {
                "ours": ours,
                "PyTorch": run_job("pytorch.time_ranking", **pytorch, device=profile.device),
                "PyKEEN": run_job("pykeen_peer.time_ranking", **pykeen, device=profile.device),
            }
            for library, result in results.items():
                share = compute_agreement(ours, result)
                if share < 1:
                    runner.add_note(f"{library}'s ranks differ at rank {rank}.", is_failure=True)
                rows.append(
                    {
                        "rank": rank,
                        "library": library,
                        "queries/s": result["rate"],
                        "our speed-up": ours["rate"] / result["rate"],
                        "% of peak": 100 * ours["flops"] * result["rate"] / runner.peaks["exact"],
                        "% equal to ours": 100 * share,
                        **runner.get_memory_columns("peak", result),
                    }
                )
    yield Table(
        "Filtered ranking",
        f"{profile.kernel_graph}, ComplEx, both sides of {profile.ranked_triples:,} triples "
        f"({profile.pykeen_triples:,} for PyKEEN), after a first pass. The weights are integers,"
        " so the ranks must be equal. On a GPU the peers use TF32, and we keep float32 accuracy.",
        rows,
    )


def compute_agreement(ours: Result, theirs: Result) -> float:
    """Returns the fraction of a peer's triples that have our rank on both sides."""
    if not (ours and theirs):
        return math.nan
    pairs = zip(ours["ranks"], theirs["ranks"], strict=False)
    return sum(a == b for a, b in pairs) / len(theirs["ranks"])
