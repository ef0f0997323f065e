"""`Scores` with chosen values, and verdicts on them."""

import numpy as np

from gd2po_trl.common.files import digest
from gd2po_trl.evaluation.scores import RowId, Scores
from gd2po_trl.evaluation.verdict import judge
from gd2po_trl.goals.language import parse_goals

FAILED = "failed"


def scores_of(values, ends=(0, 1), start=None, sources=None, identities=None, on_error=None):
    """The reward "x". A value is one sample, a list of samples, None or FAILED."""
    rows = [each if isinstance(each, list) else [each] for each in values]
    rows = [each + [None] * (max(map(len, rows)) - len(each)) for each in rows]
    numbers = np.array([[[on_error if value is FAILED else value] for value in each] for each in rows], dtype=float)
    failed = np.array([[[value is FAILED] for value in each] for each in rows])
    ids = [RowId(each, each, each) for each in identities or map(digest, range(len(rows)))]
    before = start and scores_of(start, ends, identities=identities)
    return Scores(ids, {"x": ends}, numbers, failed, {"source": sources} if sources else {}, before)


def verdict_on(goal, *given, confidence=0.95, **options):
    return judge(parse_goals({"x": goal}), {"test": scores_of(*given, **options)}, confidence)
