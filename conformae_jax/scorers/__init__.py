"""The scorer protocol and the built-in scorers."""
