"""The state of training, and its checkpoints."""

import copy
import dataclasses
import re
import shutil
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformae_jax.artifacts import termination
from conformae_jax.backend import is_accelerator
from conformae_jax.errors import InputError
from conformae_jax.inference.state import Record
from conformae_jax.io.destinations import report_write_errors
from conformae_jax.scorers.base import Params
from conformae_jax.training.trainer import TrainState

_CHUNK_BYTES = 2**23


@dataclasses.dataclass
class CheckpointState:
    """The state from which training resumes with the result of an uninterrupted run.

    Attributes:
      state: The weights and the optimiser's state.
      concepts: The current memberships; None for the baseline.
      average: The running average of the weights, if one is kept.
      best: The weights and memberships at the best validation so far, if there was one.
      history: A record for each epoch done.
    """

    state: TrainState
    concepts: jax.Array | None
    average: Params | None = None
    best: tuple[Params, jax.Array | None] | None = None
    history: list[Record] = dataclasses.field(default_factory=list)

    @property
    def params(self) -> Params:
        """The weights to validate and to keep."""
        return self.average or self.state.params


class Checkpoints:
    """The latest checkpoint in a directory. A new one replaces it only once it is complete."""

    def __init__(self, path: Path, min_seconds: float) -> None:
        self._path = path.resolve()
        self._min_seconds = min_seconds
        self._due = time.monotonic() + min_seconds
        self._pending_write: Future[None] | None = None

    def find_latest_epoch(self) -> int:
        """Returns the epoch of the latest complete checkpoint, or 0."""
        self.wait_for_write()
        return max((int(p.name) for p in self._path.glob("*") if p.name.isdigit()), default=0)

    def is_due(self) -> bool:
        """Returns whether a checkpoint is due, by this host's clock."""
        return time.monotonic() >= self._due

    def save(self, checkpoint: CheckpointState, *, in_background: bool = False) -> None:
        """Writes `checkpoint`, each host its own rows, unless its epoch is already there.

        Args:
          checkpoint: The caller may modify or donate it as soon as this returns.
          in_background: Returns once the arrays are copied to the host; call `wait_for_write`
            later. It has no effect with several hosts, whose collectives must stay in one order.
        """
        if len(checkpoint.history) <= self.find_latest_epoch():
            return
        metadata = {
            "history": copy.deepcopy(checkpoint.history),
            "has_average": checkpoint.average is not None,
            "has_best": checkpoint.best is not None,
            "num_concepts": checkpoint.state.params.num_concepts,
        }
        arrays = _flatten_arrays(checkpoint)[0]
        if in_background and jax.process_count() == 1:
            arrays = jax.device_get(arrays)
            if not is_accelerator():
                # Orbax copies a NumPy array, but not a JAX array that shares its memory.
                arrays = jax.device_put(arrays)
            self._pending_write = termination.submit_write(lambda: self._write(arrays, metadata))
        else:
            self._write(arrays, metadata)

    def wait_for_write(self) -> None:
        """Waits for a background write, if there is one, and raises its error."""
        if self._pending_write:
            self._pending_write.result()

    def restore(self, init_state: Any) -> CheckpointState:
        """Reads the latest checkpoint, on any number of devices.

        Args:
          init_state: `num_concepts -> TrainState`, which gives the shapes and the sharding.
        """
        import orbax.checkpoint as ocp

        def read_item(name: str, args: Any) -> Any:
            try:
                with self._open_manager() as manager:
                    items = ocp.args.Composite(**{name: args})
                    return manager.restore(self.find_latest_epoch(), args=items)[name]
            except Exception as error:  # Orbax has no exception types of its own.
                raise InputError(
                    f"The checkpoint in {self._path} cannot be read ({str(error)[:200]}). "
                    "Delete that directory to train from the start."
                ) from error

        metadata = read_item("notes", ocp.args.JsonRestore())
        state = init_state(metadata["num_concepts"])
        concepts = (
            np.zeros(state.params.num_entities, np.int32) if metadata["num_concepts"] else None
        )
        average = state.params if metadata["has_average"] else None
        best = (state.params, concepts) if metadata["has_best"] else None
        templates, structure = _flatten_arrays(CheckpointState(state, concepts, average, best))  # type: ignore[arg-type]
        # Not strict, as the rows that pad a table depend on the number of devices.
        arrays = read_item("arrays", ocp.args.StandardRestore(templates, strict=False))
        if state.params.entities.sharding.num_devices == 1:
            # Arrays tied to a device would make the epoch compile once more.
            arrays = {name: jnp.asarray(np.asarray(array)) for name, array in arrays.items()}
        checkpoint = CheckpointState(
            *jax.tree.unflatten(structure, [arrays[name] for name in templates])
        )
        checkpoint.history = metadata["history"]
        return checkpoint

    def _write(self, arrays: dict[str, Any], metadata: dict[str, Any]) -> None:
        import orbax.checkpoint as ocp

        # Weights hardly compress, and the compressor's buffers would be another copy of them.
        handlers = {
            "arrays": ocp.PyTreeCheckpointHandler(use_compression=False),
            "notes": ocp.JsonCheckpointHandler(),
        }
        options = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays, save_args=options), notes=ocp.args.JsonSave(metadata)
        )
        with report_write_errors(self._path):
            try:
                with self._open_manager(handlers) as manager:
                    manager.save(len(metadata["history"]), args=items)
            except (OSError, ValueError) as error:
                for partial_directory in self._path.glob("*.orbax-checkpoint-tmp*"):
                    shutil.rmtree(partial_directory, ignore_errors=True)  # The disk may be full.
                if isinstance(error, OSError):
                    raise
                # TensorStore raises ValueError, with the errno in its text.
                code = re.search(r"os_error_code='(\d+)'", str(error))
                raise (OSError(int(code[1]), "") if code else OSError(str(error))) from error
        self._due = time.monotonic() + self._min_seconds

    def _open_manager(self, handlers: dict[str, Any] | None = None) -> Any:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        return ocp.CheckpointManager(self._path, options=options, item_handlers=handlers)


def _flatten_arrays(checkpoint: CheckpointState) -> tuple[dict[str, Any], Any]:
    """Returns the arrays by name, and their tree's structure. Only split ones stay on devices."""
    fields = (checkpoint.state, checkpoint.concepts, checkpoint.average, checkpoint.best)
    leaves, structure = jax.tree.flatten(fields)
    is_local = jax.process_count() > 1
    return {
        str(number): np.asarray(leaf)
        if is_local and getattr(leaf, "is_fully_addressable", 0)
        else leaf
        for number, leaf in enumerate(leaves)
    }, structure
