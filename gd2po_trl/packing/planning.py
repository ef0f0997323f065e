"""Decides which rollouts each process computes in each pass. Plain Python, and the same on every process."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from gd2po_trl.packing.loads import Capacity, Load, Place, Row

Plan = list[list[list[Place]]]  # by pass and then by process, the rows to compute. Every process runs every pass.

_CANDIDATES = 8  # so many of the emptiest passes are tried for a group, since it may share a prefix with one


def plan_packed(rows_by_process: Sequence[Sequence[Row]], capacity: Capacity, tied: bool, may_move: bool) -> Plan:
    """Plan the fewest packed passes that fit `capacity`, of about equal size.

    Groups stay whole where they fit. With `tied`, micro-batches stay whole instead, whatever their size. With
    `may_move`, a process may compute another's rows.
    """
    split = _micro_batches if tied else _groups
    units = [split(process, rows, capacity) for process, rows in enumerate(rows_by_process)]
    best = _fewest_passes(units, 1, capacity)
    if may_move and len(units) > 1:
        moved = _fewest_passes([[unit for own in units for unit in own]], len(units), capacity)
        best = min(best, moved, key=lambda passes: sum(max(load.tokens for load in loads) for loads in passes))
    return [[load.places for load in loads] for loads in best]


def _groups(process: int, rows: Sequence[Row], capacity: Capacity) -> list[Load]:
    parts_by_prompt: dict[int, list[Load]] = defaultdict(lambda: [Load()])
    for index, row in enumerate(rows):
        if row.live:
            parts = parts_by_prompt[row.prompt]
            load = Load.of((process, index), row)
            if not capacity.fits(parts[-1], load):
                parts.append(Load())
            parts[-1].add(load)
    return [part for parts in parts_by_prompt.values() for part in parts]


def _micro_batches(process: int, rows: Sequence[Row], capacity: Capacity) -> list[Load]:
    loads = [Load.of((process, index), row) for index, row in enumerate(rows)]
    size = capacity.micro_batch_size
    return [Load.of_all(loads[start : start + size]) for start in range(0, len(loads), size)]


def _fewest_passes(pools: list[list[Load]], processes_per_pool: int, capacity: Capacity) -> list[list[Load]]:
    least = max(min(capacity.passes_for(Load(), Load.of_all(pool)), len(pool)) for pool in pools)
    count = max(math.ceil(least / processes_per_pool), 1)
    while True:
        spread = [_spread(pool, count * processes_per_pool, capacity) for pool in pools]
        if all(spread):
            # The loads are sorted, so those that run side by side are alike.
            starts = range(0, count * processes_per_pool, processes_per_pool)
            return [[load for loads in spread for load in loads[at : at + processes_per_pool]] for at in starts]
        count += 1 + count // 16


def _spread(units: list[Load], count: int, capacity: Capacity) -> list[Load]:
    """Spread `units` greedily and evenly over `count` loads, returned largest first. Empty if they do not fit."""
    loads = [Load() for _ in range(count)]
    emptiest = [(0, index) for index in range(count)]
    for unit in sorted(units, key=lambda unit: -unit.tokens):
        tried = [heapq.heappop(emptiest)[1] for _ in range(min(_CANDIDATES, count))]
        fitting = [index for index in tried if capacity.fits(loads[index], unit)]
        if not fitting:
            return []
        loads[min(fitting, key=lambda index: loads[index].tokens_with(unit))].add(unit)
        for index in tried:
            heapq.heappush(emptiest, (loads[index].tokens, index))
    return sorted(loads, key=lambda load: -load.tokens)


def plan_padded(rows_by_process: Sequence[Sequence[Row]], capacity: Capacity, prompt_widths: Sequence[int]) -> Plan:
    """Plan padded passes as in TRL, over the live rows sorted by length, so that each pass has little padding."""
    passes_by_process = []
    for process, (rows, prompt_width) in enumerate(zip(rows_by_process, prompt_widths, strict=True)):
        passes: list[list[Place]] = [[]]
        for index in _by_length(rows):
            if rows[index].live:
                width = prompt_width + rows[index].completion_length
                room = capacity.token_budget // width if capacity.token_budget else capacity.micro_batch_size
                if len(passes[-1]) >= max(room, 1):
                    passes.append([])
                passes[-1].append((process, index))
        passes_by_process.append(passes)
    return [list(side_by_side) for side_by_side in zip_longest(*passes_by_process, fillvalue=[])]


def micro_batches_of(rows: Sequence[Row], size: int, by_length: bool) -> list[list[int]]:
    """Split row indices into fixed micro-batches, for a loss that depends on which rollouts share one."""
    order = _by_length(rows) if by_length else list(range(len(rows)))
    return [order[start : start + size] for start in range(0, len(order), size)]


def _by_length(rows: Sequence[Row]) -> list[int]:
    return sorted(range(len(rows)), key=lambda index: rows[index].completion_length)
