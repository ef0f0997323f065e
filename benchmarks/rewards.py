"""Times the tool-calling rewards on hostile completions of two sizes: python -m benchmarks.rewards"""

import time

from gd2po_trl.rewards import think_length_reward, tool_correctness_reward, tool_format_reward

CALL = '{"name": "f", "parameters": {"x": 1}}\n'
TRUTH = f"<think></think>\n<tool_call>\n{CALL}</tool_call>\n<response></response>"
REPEATED = {
    "tags": "</think>\n<tool_call>\n",
    "open brackets": "[",
    "digits": "9",
    "calls": CALL,
    "broken lines": "{\n",
    "words": "so ",
}

if __name__ == "__main__":
    for name, piece in REPEATED.items():
        times = []
        for size in (100_000, 1_000_000):
            completion = f"<think></think>\n<tool_call>\n{piece * (size // len(piece))}</tool_call>"
            start = time.perf_counter()
            for reward in (tool_correctness_reward, tool_format_reward, think_length_reward):
                reward(completions=[completion], ground_truth=[TRUTH])
            times.append(1000 * (time.perf_counter() - start))
        print(f"rewards on {name:<14} 100 KB: {times[0]:6.1f} ms   1 MB: {times[1]:7.1f} ms")
