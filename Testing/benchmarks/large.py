"""Times the commands on a scan of 1000 slices and on a mesh of a million elements.

    python Testing/benchmarks/large.py ORGAN_ATLAS ABDOMEN PELVIS

The scan repeats the slices of the last in ABDOMEN, which the atlas must not hold. The mesh is of
the first in PELVIS. Both cohorts are Decathlon folders.
"""

from pairs import command  # isort: skip

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np

import ctatlas
from ctatlas.files.images import read_image, write_image
from ctatlas.files.tables import write_table

SLICES, ELEMENTS = 1000, 1_000_000

LINES = """\
info {atlas}
check {out}/cohort.csv
register {out}/scan.nrrd {other} -o {out}/T.h5
register {out}/scan.nrrd {other} -o {out}/T.h5 --method tps --labels {out}/labels.seg.nrrd
convert {out}/labels.seg.nrrd -o {out}/labels.nii.gz
organs build {out}/cohort.csv -o {out}/one.ctatlas
organs add {atlas} {out}/cohort.csv -o {out}/more.ctatlas
organs segment {atlas} {out}/scan.nrrd -o {out}/a.nii.gz
organs segment {atlas} {out}/scan.nrrd -o {out}/b.seg.nrrd --probabilities
bones mesh {bones} --structures 1 2 3 --elements {elements} -o {out}/mesh.vtu
bones build {1} {2} {3} --template {0} --labels {bones} --structures 1 2 3 --elements {elements} \
--iterations 0 -o {out}/bones.ctatlas
bones fit {out}/bones.ctatlas {4} -o {out}/fit.vtu
bones fit {out}/bones.ctatlas {out}/scan.nrrd -o {out}/large.vtu
bones export {out}/fit.vtu -o {out}/fit.inp
bones sample {out}/bones.ctatlas --weights 2 --ct -o {out}/sample.vtu
bones validate {out}/bones.ctatlas -o {out}/validation
bones stats {out}/bones.ctatlas -o {out}/stats"""


def write_large(cohort, folder):
    subject = cohort.subjects[-1]
    scan, labels = ctatlas.read_scan(subject.scan), read_image(subject.outlines[0].path)
    grid = scan.grid.rescaled(scan.grid.extent_mm / (*scan.grid.size[:2], SLICES))
    picks = np.arange(SLICES) * len(scan.array) // SLICES
    scan, labels = (ctatlas.Volume(volume.array[picks], grid) for volume in (scan, labels))
    write_image(scan, folder / "scan.nrrd")
    ctatlas.write_labels(labels, cohort.structures, folder / "labels.seg.nrrd")
    write_table(folder / "cohort.csv", ["scan", "labels"], [("scan.nrrd", "labels.seg.nrrd")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("atlas", "abdomen", "pelvis"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", default="", help="run the lines that start with this")
    given = parser.parse_args()
    abdomen, pelves = ctatlas.read_cohort(given.abdomen), ctatlas.read_cohort(given.pelvis).subjects
    with tempfile.TemporaryDirectory() as name:
        # Apart, because a child's peak memory starts from that of this process.
        writer = multiprocessing.Process(target=write_large, args=(abdomen, Path(name)))
        writer.start()
        writer.join()
        scans = [subject.scan for subject in pelves]
        paths = {"atlas": given.atlas, "other": abdomen.subjects[0].scan, "out": name}
        paths |= {"bones": pelves[0].outlines[0].path, "elements": ELEMENTS}
        for line in (line for line in LINES.splitlines() if line.startswith(given.only)):
            seconds, gb = command(*(word.format(*scans, **paths) for word in line.split()))
            print(f"{seconds:6.1f} s {gb:5.2f} GB  {line}", flush=True)


if __name__ == "__main__":
    main()
