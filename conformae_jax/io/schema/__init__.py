"""Schema inference: finds the header of a grid, and the role of each column."""
