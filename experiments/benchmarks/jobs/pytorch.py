"""The peer: ComplEx-N3 and DistMult in plain PyTorch, after Lacroix et al. (2018).

It has reciprocal relations, the full softmax and Adagrad. On a GPU it uses TF32 and
`torch.compile`. It shares only the reading of the graph with us.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from conformae_jax.data.edges import build_edges
from conformae_jax.data.graph import Graph
from conformae_jax.datasets.loading import load_graph
from experiments.benchmarks.jobs.graphs import make_integer_weights, select_triples
from experiments.benchmarks.timing import time_calls
from experiments.benchmarks.worker import UnavailableError


class Factorization(torch.nn.Module):
    """Scores edges `(entity, direction, answer)`; a direction is a relation or its reciprocal."""

    def __init__(self, entities: np.ndarray, directions: np.ndarray, scorer: str) -> None:
        super().__init__()
        self.entities = torch.nn.Parameter(torch.from_numpy(entities))
        self.directions = torch.nn.Parameter(torch.from_numpy(directions))
        self.is_complex = scorer == "complex"

    def compute_query(self, entity: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
        """Returns the vectors whose dot products with the entities are the scores."""
        if not self.is_complex:
            return entity * direction
        (a, b), (c, d) = entity.chunk(2, dim=1), direction.chunk(2, dim=1)
        return torch.cat([a * c - b * d, a * d + b * c], dim=1)

    def forward(self, edges: torch.Tensor, regularization: float) -> torch.Tensor:
        """Returns the mean of the cross-entropy and the weighted N3 penalty."""
        # A sparse gradient spares a table of zeros, but `torch.compile` cannot take one.
        ends = functional.embedding(edges[:, ::2], self.entities, sparse=not edges.is_cuda)
        direction = functional.embedding(edges[:, 1], self.directions)
        logits = functional.linear(self.compute_query(ends[:, 0], direction), self.entities)
        squares = torch.cat([ends.flatten(0, 1), direction]).square()
        if self.is_complex:
            squares = torch.add(*squares.chunk(2, dim=1))
        penalty = squares.pow(1.5).sum() / len(edges)
        return functional.cross_entropy(logits, edges[:, 2]) + regularization * penalty


class Ranker:
    """Filtered ranks, in which equal scores share the mean of their ranks."""

    def __init__(self, graph: Graph, device: str, batch: int) -> None:
        self.width, self.device = 2 * graph.num_relations, device
        known = _build_edge_tensor(graph.facts, device)
        self.keys, order = self._encode_queries(known).sort()
        self.answers = known[order, 2]
        self.scores = torch.empty(batch, graph.num_entities, device=device)

    @torch.no_grad()
    def __call__(self, model: Factorization, triples: np.ndarray) -> np.ndarray:
        """Returns `[n, 2]`: the rank of each triple's object, and of its subject."""
        batches = _build_edge_tensor(triples, self.device).split(len(self.scores))
        return torch.cat([self._rank_batch(model, x) for x in batches]).view(2, -1).T.cpu().numpy()

    def _encode_queries(self, edges: torch.Tensor) -> torch.Tensor:
        return edges[:, 0] * self.width + edges[:, 1]

    def _rank_batch(self, model: Factorization, edges: torch.Tensor) -> torch.Tensor:
        queries = model.compute_query(model.entities[edges[:, 0]], model.directions[edges[:, 1]])
        scores = torch.mm(queries, model.entities.T, out=self.scores[: len(edges)])
        target = scores.gather(1, edges[:, 2:])
        keys = self._encode_queries(edges)
        starts = torch.searchsorted(self.keys, keys)
        counts = torch.searchsorted(self.keys, keys, right=True) - starts
        rows = torch.repeat_interleave(counts)
        indices = torch.arange(len(rows), device=self.device)
        indices += (starts + counts - counts.cumsum(0))[rows]
        scores[rows, self.answers[indices]] = -math.inf
        scores.scatter_(1, edges[:, 2:], target)
        # Summing signs in place is much faster than summing two tensors of comparisons.
        return (scores.shape[1] + 1 + scores.sub_(target).sign_().sum(1)) / 2


def make_epoch(model: Factorization, regularization: float) -> Callable[[torch.Tensor, int], float]:
    """Returns `(edges, batch) -> mean loss`, which trains `model` once on each edge."""
    device = model.entities.device.type
    # Up to torch 2.11, Adagrad refuses `fused` on CUDA, where it then uses multi-tensor kernels.
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, fused=device == "cpu" or None)
    compiled = torch.compile(model, dynamic=False) if device == "cuda" else model

    def run_epoch(edges: torch.Tensor, batch: int) -> float:
        total = torch.zeros((), device=device)
        for batch_edges in edges[torch.randperm(len(edges), device=device)].split(batch):
            # One short batch an epoch is not worth a second compilation.
            loss = (compiled if len(batch_edges) == batch else model)(batch_edges, regularization)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(batch_edges)
        return total.item() / len(edges)

    return run_epoch


def use_device(device: str) -> None:
    """Seeds PyTorch and, on a GPU, turns on TF32."""
    if device == "cuda":
        if not torch.cuda.is_available():
            raise UnavailableError(f"torch {torch.__version__} finds no GPU. Install a CUDA build.")
        torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)


def time_matmul(size: int, repeats: int, device: str) -> dict[str, Any]:
    """Times a square float32 product: exact, and as training takes it."""
    use_device(device)
    matrix, out = torch.rand(2, size, size, device=device)

    def time_product() -> float:
        return time_calls(lambda: torch.mm(matrix, matrix, out=out)[0, 0].item(), repeats)[1][
            "again"
        ]

    default = time_product()
    torch.set_float32_matmul_precision("highest")
    return {"exact": time_product(), "default": default}


def train_model(
    source: str, rank: int, regularization: float, batch: int, epochs: int, device: str
) -> dict[str, Any]:
    """Returns a history like ours: its seconds include compiling, and leave out validating."""
    use_device(device)
    graph = load_graph(source)
    model = _init_model(graph, "complex", rank, device)
    epoch = make_epoch(model, regularization)
    edges, ranker = _build_edge_tensor(graph.train, device), Ranker(graph, device, batch)
    history, seconds = [], 0.0
    for number in range(1, epochs + 1):
        loss, timing = time_calls(lambda: epoch(edges, batch))
        seconds += timing["first"]
        mrr = float(np.mean(1 / ranker(model, graph.valid)))
        history.append({"epoch": number, "loss": loss, "train_seconds": seconds, "valid_mrr": mrr})
    return {"history": history}


def time_step(
    source: str, scorer: str, rank: int, batch: int, steps: int, repeats: int, device: str
) -> dict[str, Any]:
    """Times a full-softmax step of `batch` queries."""
    use_device(device)
    graph = load_graph(source)
    epoch = make_epoch(_init_model(graph, scorer, rank, device), 0.1)
    edges = _build_edge_tensor(graph.train[: steps * batch // 2], device)
    seconds = time_calls(lambda: epoch(edges, batch), repeats)[1]["again"]
    return {"seconds": seconds / math.ceil(len(edges) / batch)}


def time_ranking(
    source: str, rank: int, count: int, repeats: int, batch: int, device: str
) -> dict[str, Any]:
    """Times the filtered ranks of both sides of `count` triples."""
    use_device(device)
    graph = load_graph(source)
    entities, relations = make_integer_weights(graph, rank)
    model = Factorization(entities, relations.reshape(-1, 2 * rank), "complex").to(device)
    ranker, triples = Ranker(graph, device, batch), select_triples(graph, count)
    ranks, seconds = time_calls(lambda: ranker(model, triples), repeats)
    return {"rate": ranks.size / seconds["again"], "ranks": ranks.tolist()}


def _build_edge_tensor(triples: np.ndarray, device: str) -> torch.Tensor:
    return torch.from_numpy(build_edges(triples)).to(device, torch.int64)


def _init_model(graph: Graph, scorer: str, rank: int, device: str) -> Factorization:
    size = 2 * rank if scorer == "complex" else rank
    entities, directions = (
        torch.randn(rows, size).mul_(1e-3).numpy()
        for rows in (graph.num_entities, 2 * graph.num_relations)
    )
    return Factorization(entities, directions, scorer).to(device)
