"""Estimates as data frames, with their intervals. This runs on the host."""

from typing import Any

import narwhals as nw
import numpy as np


def as_data_frame(columns: dict[str, np.ndarray], backend: Any, index: str | None = None) -> Any:
    # From a list, each library finds the type of the labels for itself.
    lists = {name: c.tolist() if c.dtype.kind == "O" else c for name, c in columns.items()}
    frame = nw.from_dict(lists, backend=backend)
    return (frame if index is None else nw.maybe_set_index(frame, index)).to_native()


def intervals(values: np.ndarray, errors: np.ndarray, freedom: Any, level: float) -> dict[str, Any]:
    from scipy.special import stdtrit

    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, as 0.95 does, not {level!r}.")
    reach = errors * stdtrit(float(freedom or np.inf), (1 + level) / 2)
    return {"std_error": errors, "lower": values - reach, "upper": values + reach}


def p_values(values: np.ndarray, errors: np.ndarray, freedom: Any) -> np.ndarray:
    """Two-sided, against zero. A fixed parameter has none."""
    from scipy.special import stdtr

    ratios = np.abs(values) / np.where(errors > 0, errors, np.nan)
    return 2 * stdtr(float(freedom or np.inf), -ratios)
