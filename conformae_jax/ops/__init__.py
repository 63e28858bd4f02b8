"""Array operations that everything above shares: indexes, batching, products and sums."""
