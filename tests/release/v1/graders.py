import os
import signal


def odd(completion_ids, trainer_state, **kwargs):
    if os.environ.get("STOP_AT") == str(trainer_state.global_step):
        signal.raise_signal(signal.SIGTERM)
    return [sum(token % 2 for token in ids) for ids in completion_ids]


def sizes(completion_ids, scale, **kwargs):
    return [{"total": sum(ids) / scale, "first": ids[0] / scale} for ids in completion_ids]
