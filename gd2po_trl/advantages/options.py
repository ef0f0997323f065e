"""The estimator's settings. Imports no torch, so that `--help` can name their defaults."""

from dataclasses import dataclass, fields

CONFLICT_FILTERS = ("snr", "hard", "none")
NORMALIZATIONS = ("token", "rollout", "none")


@dataclass(frozen=True)
class EstimatorOptions:
    """The advantage estimator's settings, checked, and named as in `GD2POConfig`. The defaults are the paper's."""

    conflict_filter: str = "snr"
    snr_threshold: float = 0.8
    query_reweighting: bool = True
    advantage_normalization: str = "token"
    drop_flat_groups: bool = False
    target_keep_fraction: float | None = None

    def __post_init__(self) -> None:
        for name, choices in (("conflict_filter", CONFLICT_FILTERS), ("advantage_normalization", NORMALIZATIONS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        if not _is_share(self.snr_threshold):
            raise ValueError(f"snr_threshold must be a number from 0 to 1, not {self.snr_threshold!r}.")
        if self.target_keep_fraction is None:
            return
        if not _is_share(self.target_keep_fraction):
            raise ValueError(f"target_keep_fraction must be a number from 0 to 1, not {self.target_keep_fraction!r}.")
        if self.conflict_filter != "snr":
            raise ValueError(
                f"target_keep_fraction adapts τ, so it needs conflict_filter 'snr', not {self.conflict_filter!r}."
            )


def _is_share(value: float) -> bool:
    return not isinstance(value, str | bool | None) and 0 <= value <= 1


DEFAULTS = EstimatorOptions()
ESTIMATOR_FIELDS = tuple(field.name for field in fields(EstimatorOptions))
