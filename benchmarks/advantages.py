"""Times `compute_advantages`: python -m benchmarks.advantages"""

import statistics
import time

import torch

from gd2po_trl import compute_advantages


def milliseconds(rollouts: int, device: str) -> float:
    rewards, lengths = torch.randn(rollouts, 3, device=device), torch.randint(1, 1024, (rollouts,), device=device)
    times = []
    for _ in range(220):
        start = time.perf_counter()
        compute_advantages(rewards, 4, lengths=lengths).advantages.cpu()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[20:])


if __name__ == "__main__":
    torch.manual_seed(0)
    for device in ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]:
        for rollouts in (2_048, 20_480, 204_800):
            print(
                f"compute_advantages on {device}, {rollouts:>7,} rollouts × 3: {milliseconds(rollouts, device):6.2f} ms"
            )
