"""Type completion: ranks known types for every entity, from the types of a few."""
