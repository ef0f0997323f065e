"""The data preparation of mixture.yaml."""

from typing import Any


def from_multiple_choice(row: dict[str, Any]) -> dict[str, Any]:
    """Numbers the options, so that the grader of sums can grade these questions too."""
    choices = row["choices"]
    options = "\n".join(f"{number}. {text}" for number, text in enumerate(choices["text"], 1))
    return {
        "prompt": f"{row['question']}\n{options}\nAnswer with the number of the right option.",
        "solution": str(choices["label"].index(row["answerKey"]) + 1),
    }
