"""What all our figures share. They are drawn without pyplot, so no window opens and no global state changes."""

from matplotlib.axes import Axes

BLUE, ORANGE, GREY = "#2563a8", "#d9722e", "#6b7280"


def label(text: str, width: int = 28) -> str:
    """A user's name as matplotlib should draw it: not read as mathematics, and not too long."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return (text if len(text) <= width else f"{text[: width - 1]}…").replace("$", r"\$")


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
