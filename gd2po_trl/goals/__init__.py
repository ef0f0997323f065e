"""Goals: what `reward_goals` can say, the controller that turns bounds into weights, and how a bound stands.

Goals are this project's addition to the method. The package needs torch alone, and knows no trainer.
"""
