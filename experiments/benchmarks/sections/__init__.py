"""A section starts jobs and yields tables. It imports nothing heavy: see `harness`."""
