"""Losses, regularisers, Adagrad, negative sampling and the epoch."""
