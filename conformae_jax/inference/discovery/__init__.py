"""The likeliest missing links, with scores that compare across queries and relations.

A link's score is the mean, over its two sides, of the term

    a * log(how many answers the query is expected to lack) + b + log P(answer | one is missing),

where the probability is a softmax over the answers that are not known. Asking both sides keeps out
hubs, which are likely from one side only. The calibration fits `a`, and `b` for each relation;
without one they are 1 and 0.

`search` finds the links, `selection` drops the redundant ones, and `listing` labels the result.
"""
