"""The paper's experiments. Run them from the repository's root; they are never installed."""
