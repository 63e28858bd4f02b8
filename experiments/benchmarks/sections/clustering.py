"""Clustering against scikit-learn, with the quality beside each time."""

from collections.abc import Iterator

from experiments.benchmarks.harness import Runner
from experiments.benchmarks.tables import Table

_KMEANS = {"our_kmeans": "our k-means", "kmeans": "scikit-learn's KMeans"}
_SPECTRAL = {
    "our_spectral": "our spectral",
    "spectral": "scikit-learn's spectral, default",
    "sparse_spectral": "scikit-learn's spectral, 10 neighbours, LOBPCG",
}
# They are slow, and compile nothing.
_TIMED_ONCE = ("spectral", "sparse_spectral")


def measure_clustering(runner: Runner) -> Iterator[Table]:
    """Clusters a graph's path features, and rows with planted clusters."""
    profile, rows = runner.profile, []
    cases: list[tuple[str, str | int, dict[str, str]]] = [
        *(
            (f"{name} paths", x, _KMEANS)
            for name, x in runner.prepare_sources([profile.kernel_graph]).items()
        ),
        ("planted", profile.kmeans_rows, _KMEANS),
        ("planted", profile.spectral_rows, _SPECTRAL),
    ]
    for name, data, methods in cases:
        results = [
            runner.run_job(
                "clustering.time_clustering",
                method=method,
                data=data,
                num_clusters=profile.num_clusters,
                repeats=0 if method in _TIMED_ONCE else profile.repeats,
            )
            for method in methods
        ]
        ours = results[0]
        rows += [
            {
                "rows": f"{name}, {ours['shape']}" if ours else name,
                "method": label,
                "first call s": result["first"],
                "again s": result["again"],
                "our speed-up, first": result["first"] / ours["first"],
                "our speed-up, again": result["first" if method in _TIMED_ONCE else "again"]
                / ours["again"],
                "inertia over ours": result["inertia"] / ours["inertia"],
                "NMI": result["nmi"],
                **runner.get_memory_columns("peak", result),
            }
            for (method, label), result in zip(methods.items(), results, strict=True)
        ]
    yield Table(
        "Clustering",
        f"{profile.num_clusters} clusters of rows of length one, one seed. Our first call includes "
        "compiling. A peer that is timed once has that time in both ratios. "
        "Lower inertia is better; NMI is against the planted clusters.",
        rows,
    )
