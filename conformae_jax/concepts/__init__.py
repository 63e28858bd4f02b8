"""Augmentation, E-steps, roles, communities, the concept prior and descriptions."""
