"""One module for each subcommand. Its `run_command` takes dataclasses of options."""
