"""The same run on one process and on several, which communicate over loopback."""

import json
import math
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from experiments.benchmarks.harness import Runner
from experiments.benchmarks.tables import Table

_PROCESS_COUNTS = (1, 2, 4)
# Sums are rounded in another order, which can swap candidates with nearly equal scores.
_MRR_TOLERANCE = 5e-3


def measure_hosts(runner: Runner) -> Iterator[Table]:
    """Reports each process's peak memory, and checks the metrics against those of one process."""
    if runner.profile.device != "cpu":
        runner.add_note("Skipped hosts: its processes would share one accelerator.")
        return
    for name, source in runner.prepare_sources(list(runner.profile.host_graphs)).items():
        flags = runner.profile.host_graphs[name]
        rows = [_run_processes(runner, count, source, flags) for count in _PROCESS_COUNTS]
        for row in rows:
            row["MRR difference"] = abs(row["test MRR"] - rows[0]["test MRR"])
            if row["MRR difference"] > _MRR_TOLERANCE:
                note = (
                    f"On {name}, the test MRR of {row['processes']} processes differs from one's."
                )
                runner.add_note(note, is_failure=True)
        yield Table(
            f"Several hosts: {name}",
            f"`{' '.join(['conformae train', *flags])}`, from reading to the report, with one CPU "
            "device in each process. Memory is the peak resident size. The processes share this "
            "machine's cores, so more of them are not faster.",
            rows,
        )


def _run_processes(runner: Runner, count: int, source: str, flags: Sequence[str]) -> dict[str, Any]:
    run = runner.make_directory() / "run"
    arguments = ["train", f"--data={source}", f"--out={run}", *flags]
    with socket.socket() as reservation, ThreadPoolExecutor(count) as pool:
        # Bound but not listening, so that only a coordinator that names the port can use it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        cluster = [
            f"--coordinator=127.0.0.1:{reservation.getsockname()[1]}",
            f"--num_processes={count}",
        ]

        def run_process(index: int) -> dict[str, Any]:
            host_flags = [*cluster, f"--process_id={index}"] if count > 1 else []
            return runner.run_command(*arguments, *host_flags)

        results = list(pool.map(run_process, range(count)))
    loss = mrr = mean_rank = math.nan
    if all(results):
        loss = json.loads((run / "history.jsonl").read_text().splitlines()[-1])["loss"]
        test = json.loads((run / "metrics.json").read_text())["test"]
        mrr, mean_rank = test["mrr"], test["mean_rank"]
    return {
        "processes": count,
        "largest GB": max(result["memory_gb"] for result in results),
        "smallest GB": min(result["memory_gb"] for result in results),
        "whole run s": max(result["wall"] for result in results),
        "last loss": loss,
        "test mean rank": mean_rank,
        "test MRR": mrr,
    }
