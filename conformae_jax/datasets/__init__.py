"""Loading a graph: the named data sets, their downloads and the demo."""
