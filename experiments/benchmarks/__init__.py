"""Our speed and memory beside the peers': `python -m experiments.benchmarks.main --help`."""
