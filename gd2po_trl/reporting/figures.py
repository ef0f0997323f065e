"""What all our figures share. They are drawn without pyplot, so no window opens and no global state changes."""

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

BLUE, ORANGE, GREY = "#2563a8", "#d9722e", "#6b7280"


def label(text: str, width: int = 28) -> str:
    """Make a user's name safe for matplotlib to draw: not read as mathematics, and at most `width` long."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return (text if len(text) <= width else f"{text[: width - 1]}…").replace("$", r"\$")


def tidy(axes: Axes) -> None:
    """Give `axes` our look: a light grid, and no frame at the top and right."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)


def step_axis(axes: Axes, ticks: int = 6) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True))


def share_axis(axes: Axes) -> None:
    """Make the y axis run from 0% to 100%."""
    axes.set(ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
