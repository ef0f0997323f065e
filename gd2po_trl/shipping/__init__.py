"""What becomes of a trained model: it is saved, merged, verified, and pushed if the gate allows."""
