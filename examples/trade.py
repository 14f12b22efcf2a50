"""Reproduce a published gravity table: what distance, borders, language and empire cost trade.

    python examples/trade.py trade.csv

The CSV has one row for each year, exporter and importer, with the columns named in `COLUMNS`. The
published figures are from Yotov, Piermartini, Monteiro and Larch (2016), *An Advanced Guide to
Trade Policy Analysis*, chapter 1, table 1, column 4. docs/flows.md says where to get their data.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxgap as jg

COLUMNS = ["year", "exporter", "importer", "trade", "dist", "cntg", "lang", "clny"]
PUBLISHED = {
    "log distance": (-0.841, 0.032),
    "common border": (0.437, 0.083),
    "common language": (0.247, 0.077),
    "colonial tie": (-0.222, 0.116),
}


def read_rows(path):
    # By default pandas would read Namibia's code, NA, as a missing value.
    rows = pd.read_csv(path, keep_default_na=False, na_values=[""], skipinitialspace=True)
    if missing := [name for name in COLUMNS if name not in rows]:
        raise ValueError(f"the first line must name, between commas, the columns {missing}")
    rows = rows.dropna(how="all")
    # A country spelled in two ways would have its domestic trade counted as foreign.
    if odd := set(rows.exporter.dropna()) ^ set(rows.importer.dropna()):
        raise ValueError(f"these appear only as exporter or only as importer: {odd}")
    return rows


def as_flows(rows):
    """One market a year, without domestic trade. The two directions of a pair are one cluster."""
    features = [np.log(rows.dist.astype(float)), rows.cntg, rows.lang, rows.clny]
    exporter, importer = rows.exporter, rows.importer
    in_order = exporter < importer
    return jg.Flows.from_table(
        exporter,
        importer,
        rows.trade,
        dict(zip(PUBLISHED, features, strict=True)),
        market=rows.year,
        allowed=exporter != importer,
        clusters=exporter.where(in_order, importer) + "-" + importer.where(in_order, exporter),
    )


def print_table(found):
    # A regression explains trade, and a cost explains its absence: the signs are opposite.
    fitted = zip(-np.asarray(found.cost.theta), found.standard_errors.theta.tolist(), strict=True)
    print(f"{'':16}{'coefficient':>18}{'published':>18}")
    for name, ours in zip(PUBLISHED, fitted, strict=True):
        cells = (f"{value:.3f} ({error:.3f})" for value, error in (ours, PUBLISHED[name]))
        print(f"{name:16}" + "".join(f"{cell:>18}" for cell in cells))


def plot_flows(found, flows, path):
    allowed = np.asarray(flows.allowed)
    fitted = np.asarray(jg.predict(found.cost, flows, epsilon=1.0))[allowed]
    observed = np.asarray(flows.plan)[allowed]
    moved = observed > 0
    _, axes = plt.subplots(figsize=(5.5, 5), layout="constrained")
    axes.loglog(observed[moved], fitted[moved], ".", markersize=2, alpha=0.25, rasterized=True)
    axes.axline((1, 1), (10, 10), color="black", linewidth=0.8)
    axes.set_xlabel(f"observed trade ({np.sum(~moved):,} zero flows not shown)")
    axes.set(ylabel="fitted trade", title="Trade between two countries in one year")
    plt.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", help="the table of trade flows")
    parser.add_argument("--save", default="trade.png", help="where the picture goes")
    options = parser.parse_args()
    try:
        flows = as_flows(read_rows(options.csv))
        found = jg.fit(jg.LinearCost(np.zeros(len(PUBLISHED))), flows, epsilon=1.0)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{options.csv}: {error}\n")
    print_table(found)
    plot_flows(found, flows, options.save)
    print(f"Saved {options.save}")


if __name__ == "__main__":
    main()
