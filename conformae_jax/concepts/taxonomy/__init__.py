"""A taxonomy: nested and overlapping concepts, found from the triples alone."""
