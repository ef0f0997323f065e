"""One module for each trainer class that we extend. A new release of TRL or transformers changes only these."""
