"""Compares the verdicts of a batch of bone fits with their Dice against independent labels.

    python Testing/benchmarks/bone_verdicts.py FITS LABELS

FITS is the output folder of `ctatlas bones fit`, and LABELS a folder named like the scans. A scan
that was refused counts as flagged, with Dice 0.
"""

import argparse
from pathlib import Path

import numpy as np

import ctatlas
from ctatlas.files.images import images_in, read_image, stem
from ctatlas.files.tables import read_table

SHORTFALL = 0.15


def dice(mesh_path, labels_path):
    if not mesh_path.exists():
        return 0
    mesh, truth = ctatlas.read_mesh(mesh_path).mesh, read_image(labels_path)
    found, true = ctatlas.mesh_labels(mesh, truth.grid).array, np.isin(truth.array, mesh.bones)
    return 2 * np.sum(true & (found == truth.array)) / (true.sum() + np.count_nonzero(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("fits", "labels"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    labels = {stem(path): path for path in images_in(arguments.labels)}
    columns = {column: (column,) for column in ("scan", "verdict", "note")}
    rows = list(read_table(arguments.fits / "review.csv", columns, list(columns)).values())
    scores = np.array([dice(arguments.fits / f"{r['scan']}.vtu", labels[r["scan"]]) for r in rows])
    flagged = np.array([row["verdict"] != "good" for row in rows])
    poor = scores < np.median(scores) - SHORTFALL
    for n in np.flatnonzero(flagged | poor):
        print(f"{scores[n]:.2f}", *rows[n].values())
    print(f"{len(rows)} fits: median Dice {np.median(scores):.3f}, mean {scores.mean():.3f}")
    print(f"Flagged: {flagged[poor].sum()} of {poor.sum()} poor ones")
    print(f"Flagged: {flagged[~poor].sum()} of {(~poor).sum()} others")
    print(f"Least Dice of a fit judged good: {scores[~flagged].min():.3f}")


if __name__ == "__main__":
    main()
