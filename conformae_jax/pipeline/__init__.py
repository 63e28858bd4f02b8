"""A whole run: the training loop, the background work, the prior and fine-tuning."""
