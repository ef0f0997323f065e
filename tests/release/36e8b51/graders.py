import os
import signal


def odd(completion_ids, trainer_state, **kwargs):
    if os.environ.get("STOP_AT") == str(trainer_state.global_step):
        signal.raise_signal(signal.SIGTERM)
    return [ids[0] % 2 for ids in completion_ids]


def sizes(completion_ids, drift, trainer_state, scale, **kwargs):
    """On held-out rows, `total` is lowest at step 2, which makes that the best checkpoint."""
    distance = abs(trainer_state.global_step - 2)
    return [
        {"total": sum(ids) / scale + each * distance, "first": ids[0] / scale, "last": ids[-1] / scale}
        for ids, each in zip(completion_ids, drift, strict=True)
    ]


def constant(completions, **kwargs):
    return [1.0] * len(completions)


def flaky(completion_ids, trainer_state, **kwargs):
    """Is out of order for the two generation batches before the stop, and with OUTAGE for the third too."""
    if trainer_state.global_step in (6, 7) or os.environ.get("OUTAGE"):
        raise ConnectionError("the grader is down")
    return [{"passed": ids[-1] % 2, "style": ids[-1] % 5} for ids in completion_ids]


class Game:
    reward_names = ("won", "moves")

    def reset(self, level, **kwargs):
        self.level = level

    def get_reward(self):
        return {"won": self.level % 2, "moves": self.level}
