"""A query-conditioned graph network, which scores candidates from a subgraph around the query.

It has no parameter for any entity, so it also applies to graphs that it was not trained on.
`subgraphs` samples its input, `layers` has the network, and `training` fits it.
"""
