"""File formats: each is read into a `Grid` of fields, before any column has a role."""
