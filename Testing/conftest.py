import numpy as np
import pytest
from making import SPACING_MM, phantom

import ctatlas
from ctatlas.studies.demo import write_phantoms
from ctatlas.studies.phantom import ORGANS


@pytest.fixture(params=range(5))
def random(request):
    """Runs a property test with several seeds."""
    return np.random.default_rng(request.param)


@pytest.fixture(scope="session")
def cohort_folder(tmp_path_factory):
    """Phantoms 1 to 4. Phantom 0 is kept out of every atlas."""
    folder = tmp_path_factory.mktemp("cohort")
    write_phantoms(folder, range(1, 5), SPACING_MM)
    return folder


@pytest.fixture(scope="session")
def atlas_file(cohort_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("atlas") / "organs.ctatlas"
    settings = ctatlas.OrganSettings(spacing_mm=SPACING_MM)
    ctatlas.build_files([cohort_folder], path, settings, structures=ORGANS)
    return path


@pytest.fixture(scope="session")
def atlas(atlas_file):
    return ctatlas.load_organ_atlas(atlas_file)


@pytest.fixture(scope="session")
def segmentation(atlas):
    return ctatlas.segment(atlas, phantom(0).scan)
