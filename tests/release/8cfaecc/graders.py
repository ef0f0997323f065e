import os
import signal


def odd(completion_ids, trainer_state, **kwargs):
    if os.environ.get("STOP_AT") == str(trainer_state.global_step):
        signal.raise_signal(signal.SIGTERM)
    return [ids[0] % 2 for ids in completion_ids]


def size(completion_ids, **kwargs):
    return [ids[-1] / 300 for ids in completion_ids]


def small(completion_ids, **kwargs):
    return [int(ids[0] < 240) for ids in completion_ids]
