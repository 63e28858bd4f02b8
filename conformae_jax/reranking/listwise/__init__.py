"""The second stage: a network that reorders the first stage's best candidates, on all evidence.

`scores` has the network and the score function, and `fitting` fits it to held-out triples.
"""
