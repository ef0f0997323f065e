"""`gd2po compare`: from the folders of runs and evaluations to a choice between them."""
