"""`gd2po diagnose`: from logged rollouts to findings about their conflicts."""
