"""Reranking: corrections of any score function by features of the training triples.

`base` has the protocol, and `external` adapts the models of other libraries. `sources` computes
the features, with `paths` for rules, `associations` for frequent edges and `evidence` for their
layouts. `scores` applies their weights, and `fitting` fits them by `regression`. `lifting` reranks
trained facts and their absent mirrors.
"""
