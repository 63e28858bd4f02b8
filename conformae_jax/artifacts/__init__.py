"""The files of a run: the model, checkpoints, outputs and exports."""
