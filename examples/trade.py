"""Reproduce published gravity tables, and ask what trade would be without trade agreements.

    python examples/trade.py trade.csv [agreements.csv]

The files have one row for each year, exporter and importer, with the columns named in `COLUMNS`,
and perhaps `rta`. The published figures are from Yotov, Piermartini, Monteiro and Larch (2016),
*An Advanced Guide to Trade Policy Analysis*. docs/flows.md says where to get their data.
"""

import argparse
import csv
from functools import partial, reduce

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxgap as jg

KEYS = ["year", "exporter", "importer"]
COLUMNS = [*KEYS, "trade", "dist", "cntg", "lang", "clny"]
PUBLISHED = {
    "log distance": (-0.841, 0.032),
    "common border": (0.437, 0.083),
    "common language": (0.247, 0.077),
    "colonial tie": (-0.222, 0.116),
}
PUBLISHED_WITH_PAIRS = {"trade agreement": (0.557, 0.102)}
# The guide takes sigma = 7, and measures prices against Germany's.
ELASTICITY, REFERENCE = 6, "DEU"


def read_file(path):
    # pandas finds the separator. By default it would read Namibia's code, NA, as a missing value.
    missing = {"keep_default_na": False, "na_values": [""]}
    rows = pd.read_csv(
        path, sep=None, engine="python", encoding="utf-8-sig", skipinitialspace=True, **missing
    )
    return rows.rename(columns=lambda name: name.strip().lower()).dropna(how="all")


def read_rows(*paths):
    rows = reduce(partial(pd.merge, how="left", on=KEYS), map(read_file, paths))
    if missing := [name for name in COLUMNS if name not in rows]:
        raise ValueError(f"the first line must name the columns {missing}")
    # A country spelled in two ways would have its domestic trade counted as foreign.
    if odd := set(rows.exporter.dropna()) ^ set(rows.importer.dropna()):
        raise ValueError(f"these appear only as exporter or only as importer: {odd}")
    one, other = rows.exporter.astype(str), rows.importer.astype(str)
    return rows.assign(pair=one.where(one < other, other) + "-" + other.where(one < other, one))


def gravity_table(rows, features, **options):
    """One market a year, with the guide's errors: a plain sandwich over pairs of countries."""
    columns = rows.exporter, rows.importer, rows.trade, features
    errors = {"clusters": rows.pair, "variance": "sandwich"}
    return jg.Flows.from_table(*columns, market=rows.year, **errors, **options)


def as_flows(rows):
    """Chapter 1, table 1, column 4, which leaves out domestic trade."""
    features = [np.log(rows.dist.astype(float)), rows.cntg, rows.lang, rows.clny]
    features = dict(zip(PUBLISHED, features, strict=True))
    return gravity_table(rows, features, allowed=rows.exporter != rows.importer)


def with_pair_effects(rows):
    """Table 3, in which an effect for each pair absorbs all that does not change over time."""
    return gravity_table(rows, {"trade agreement": rows.rta}, effects={"pair": rows.pair})


def fit_and_print(flows, published):
    found = jg.fit(jg.LinearCost(np.zeros(len(published))), flows, epsilon=1.0)
    print(f"{f'{found.sample.rows_used:,} flows':16}{'coefficient':>18}{'published':>18}")
    for name, row in found.table().iterrows():
        both = (row.coefficient, row.std_error), published[name]
        print(f"{name:16}" + "".join(f"{f'{b:.3f} ({error:.3f})':>18}" for b, error in both))
    return found


def print_counterfactual(found, rows):
    reference = REFERENCE if REFERENCE in set(rows.importer) else None
    tables = with_pair_effects(rows), with_pair_effects(rows.assign(rta=0))
    result = found.counterfactual(*tables, elasticity=ELASTICITY, reference=reference)
    year = rows.year.max()
    abroad = result.flows.query("market == @year and origin != destination")
    fall = 1 - abroad.after.sum() / abroad.before.sum()
    print(f"\nWithout agreements, trade between countries in {year} is {fall:.1%} lower.")
    print("The largest rises in buyers' prices, in per cent, with 95% intervals:")
    prices = result.destinations.query("market == @year").set_index("destination")
    largest = prices.nlargest(5, "change")[["change", "lower", "upper"]]
    print((100 * np.expm1(largest)).round(1).to_string(index_names=False))


def plot_flows(rows, path):
    moved = rows[rows.observed > 0]
    _, axes = plt.subplots(figsize=(5.5, 5), layout="constrained")
    axes.loglog(moved.observed, moved.fitted, ".", markersize=2, alpha=0.25, rasterized=True)
    axes.axline((1, 1), (10, 10), color="black", linewidth=0.8)
    axes.set_xlabel(f"observed trade ({len(rows) - len(moved):,} zero flows not shown)")
    axes.set(ylabel="fitted trade", title="Trade between two countries in one year")
    plt.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="+", help="the table of trade flows, in one file or several")
    parser.add_argument("--save", default="trade.png", help="where the picture goes")
    options = parser.parse_args()
    try:
        rows = read_rows(*options.csv)
        flows = as_flows(rows)
        plot_flows(fit_and_print(flows, PUBLISHED).predict(flows), options.save)
        if "rta" in rows:
            print("\nWith pair effects:")
            print_counterfactual(fit_and_print(with_pair_effects(rows), PUBLISHED_WITH_PAIRS), rows)
    except (OSError, KeyError, ValueError, csv.Error) as error:
        parser.exit(1, f"{', '.join(options.csv)}: {error}\n")
    print(f"Saved {options.save}")


if __name__ == "__main__":
    main()
