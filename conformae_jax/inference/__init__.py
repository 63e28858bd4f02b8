"""What a trained model answers: ranks, predictions, explanations and discoveries."""
