"""Goals: what `reward_goals` can say, the controller that turns bounds into weights, and the verdict on a model.

Goals are this project's addition to the method. The package needs torch and scipy alone, and knows no trainer.
"""
