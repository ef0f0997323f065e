"""Goals: what `reward_goals` can say, and the controller that turns bounds into weights.

Goals are this project's addition to the method. The package needs torch alone, and knows no trainer.
"""
