"""The `conformae` command. Each subcommand's `run_command` takes dataclasses of options."""

import atexit
import gc
import importlib
import itertools
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from conformae_jax.artifacts import termination
from conformae_jax.cli import flags
from conformae_jax.cli.compilation_cache import enable_compilation_cache
from conformae_jax.errors import (
    DivergenceError,
    InputError,
    TerminatedError,
    render_flags,
    suggest_near_matches,
)
from conformae_jax.io.destinations import parse_local_path

COMMANDS = {
    "train": "Train a model on a graph, and write its run directory",
    "evaluate": "Rank the held-out triples, or those of a file",
    "predict": "Complete (subject, relation, ?) or (?, relation, object)",
    "neighbours": "List the entities with the most similar embeddings",
    "concepts": "Show the concepts, and score them against known types",
    "types": "Rank types for every entity, from the known types of a few",
    "discover": "Find the most probable missing links",
    "score": "Give each triple of a file a score and a probability",
    "audit": "List the training facts that are most likely to be wrong",
    "add": "Add new entities and facts to a model",
    "export": "Write embeddings, concepts, the taxonomy as RDFS and the augmented graph",
    "inspect": "Count a graph's triples, duplicates and leaks; estimate training cost",
    "compare": "Measure whether concepts help on a graph",
}
_HELP_FLAGS = {"-h", "--help", "-help", "--helpfull"}
_THREAD_NAMES = ("preparation", "compilation")  # Of `pipeline.preparation`, which imports JAX.
_OUT_OF_MEMORY = re.compile(r"(RESOURCE_EXHAUSTED|Out of memory).*")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    if argv is None:
        set_up_process()
    arguments = list(sys.argv[1:] if argv is None else argv)
    status = run_and_report_errors("conformae", lambda: _dispatch_command(arguments))
    is_preparing = any(thread.name.startswith(_THREAD_NAMES) for thread in threading.enumerate())
    if argv is None and status and is_preparing:
        # Python would wait for these threads, and Leiden can take minutes on a large graph.
        import jax

        jax.distributed.shutdown()  # Otherwise the other hosts abort when this one disconnects.
        sys.stderr.flush()
        os._exit(status)
    return status


def run_and_report_errors(program: str, action: Callable[[], None]) -> int:
    """Runs `action` and returns an exit status. Expected errors are printed without a traceback."""
    try:
        action()
        sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would flush, and fail, again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, DivergenceError, OSError, MemoryError) as error:
        print(f"{program}: {render_flags(str(error)) or 'Out of memory.'}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(f"\n{program}: Interrupted. The same command resumes saved work.", file=sys.stderr)
        return 130
    except TerminatedError as error:
        print(f"{program}: {error}", file=sys.stderr)
        return termination.EXIT_STATUS
    except (RuntimeError, ValueError) as error:  # JAX raises both; this module does not import it.
        if not (match := _OUT_OF_MEMORY.search(str(error))):
            raise
        print(
            f"{program}: The device ran out of memory ({match[0][:200]}). Lower --batch_size, "
            "--num_negatives or --rank, or stop other processes that use the device.",
            file=sys.stderr,
        )
        return 1
    return 0


def _dispatch_command(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "help"
    if name in {"help", *_HELP_FLAGS}:
        lines = [f"  {command:<12}{summary}" for command, summary in COMMANDS.items()]
        print("usage: conformae COMMAND [--flag=value ...]\n", *lines, sep="\n")
        print("\nStart with: conformae train --data=demo --out=runs/demo")
        print("`conformae COMMAND --help` lists a command's flags.")
    elif name == "--version":
        from importlib import metadata

        print(metadata.version("conformae-jax"))
    elif name not in COMMANDS:
        raise InputError(
            f"Unknown command {name!r}.{suggest_near_matches(name, COMMANDS)} Try --help."
        )
    else:
        run_command = importlib.import_module(f"conformae_jax.cli.commands.{name}").run_command
        if _HELP_FLAGS.intersection(arguments):
            print(f"usage: conformae {name} [--flag=value ...]\n\n{COMMANDS[name]}.\n")
            print(flags.format_help(run_command))
        else:
            option_groups = flags.parse_flags(run_command, arguments)
            for options, flag in itertools.product(option_groups, ("out", "run")):
                parse_local_path(getattr(options, flag, None) or "")  # Before any data is read.
            run_command(*option_groups)


class _FlagFormatter(logging.Formatter):
    """Shows the parameters in the library's log messages as flags."""

    def format(self, record: logging.LogRecord) -> str:
        return render_flags(super().format(record))


def set_up_process() -> None:
    """Configures a process that the command owns. Call it before JAX is imported."""
    enable_compilation_cache()
    termination.install_exit_handler()
    _suppress_checkpoint_tracebacks()
    # Importing and tracing make many objects and few cycles; at exit, none is worth collecting.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    logger = logging.getLogger("conformae_jax")
    handler = logging.StreamHandler()
    handler.setFormatter(_FlagFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _suppress_checkpoint_tracebacks() -> None:
    """A failed checkpoint is raised to its caller, but Orbax's threads also print it.

    TensorStore's other writes then complete on a closed event loop, at any later time.
    """
    from absl import logging as absl_logging

    absl_logging.get_absl_logger().addFilter(
        lambda record: not (record.exc_info and "orbax" in record.pathname)
    )
    report_unraisable = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report_unraisable(unraisable)

    sys.unraisablehook = handle_unraisable
