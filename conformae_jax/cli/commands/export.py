"""`conformae export`."""

from conformae_jax.cli.common import OutputOptions, RunOptions
from conformae_jax.io.files import parse_directory_path


def run_command(run: RunOptions, output: OutputOptions) -> None:
    """Exports the model, and prints the paths of the files written."""
    run.load_model().export(output.out)
    paths = parse_directory_path(output.out).rglob("*")
    print(*sorted(path for path in paths if path.is_file()), sep="\n")
