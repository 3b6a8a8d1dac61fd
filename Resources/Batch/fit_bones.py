"""Fit a bone atlas to scans.

Slicer --no-splash --no-main-window --python-script fit_bones.py ATLAS OUT SCAN...
"""

from ctatlas.scene.batch import batch_parser, run_and_exit
from TetraMeshAtlas import TetraMeshAtlasLogic

parser, logic = batch_parser(__doc__), TetraMeshAtlasLogic()
parser.add_argument("--keep-labels", action="store_true", help="also write a segmentation")
run_and_exit(
    parser,
    logic,
    lambda given: logic.fit_files.steps(
        given.atlas, given.scans, given.out, keep_labels=given.keep_labels
    ),
)
