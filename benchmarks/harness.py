"""What every benchmark shares: timing, optional peers, the hardware's name and tables."""

import importlib
import os
import platform
import time
from pathlib import Path

import jax
import numpy as np


def time_once(function):
    """Seconds for one call, waiting for JAX to finish, and the call's result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def time_best(function, seconds=0.3):
    """The best time over about `seconds` of calls, and the result. The first call warms up.

    A call that takes ten times the allowance is not repeated, so compile slow JAX code first.
    """
    best, result = time_once(function)
    if best > 10 * seconds:
        return best, result
    spent = 0.0
    while spent < seconds:
        elapsed, result = time_once(function)
        best, spent = min(best, elapsed), spent + elapsed
    return best, result


def peer(module):
    """The imported module, or None after saying that it is skipped."""
    try:
        return importlib.import_module(module)
    except ImportError:
        print(f"Skipping {module}: not installed. The `bench` extra has the peers.")
        return None


def hardware():
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
        name = f"{models[0] if models else platform.processor()}, {os.cpu_count()} cores"
    return f"{name}; jax {jax.__version__}; Python {platform.python_version()}"


def geometric_mean(ratios):
    return float(np.exp(np.mean(np.log(ratios))))


def print_table(header, rows):
    """Print a Markdown table, each row as soon as it comes, and return the rows."""

    def text(cell):
        if isinstance(cell, float):
            return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.3g}"
        return "" if cell is None else str(cell)

    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    printed = []
    for row in rows:
        print(f"| {' | '.join(map(text, row))} |", flush=True)
        printed.append(row)
    return printed
