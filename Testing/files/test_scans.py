import gzip

import numpy as np
import pytest
import SimpleITK as sitk
from making import ORIENTATIONS, moved, random_grid, reoriented, small_scan, write_dicom

from ctatlas import InputError, Volume, read_scan
from ctatlas.files.images import read_image, to_image, write_image
from ctatlas.files.scans import find_scans
from ctatlas.model.grid import affine_matrix

ENDINGS = [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"]
TILT = affine_matrix([[1, 0, 0], [0, 1, 0], [0, 0.3, 1]], 0)


def assert_same(found, expected):
    assert found.upright().grid.matches(expected.upright().grid)
    assert np.array_equal(found.upright().array, expected.upright().array)


@pytest.mark.parametrize("ending", ENDINGS)
def test_oblique_scans_survive_each_format(tmp_path, random, ending):
    grid = random_grid(random, (31, 33, 32))
    scan = Volume(random.integers(-1000, 1000, grid.shape).astype(np.int16), grid)
    write_image(scan, path := tmp_path / "é 肝" / f"a b{ending}")
    assert read_scan(path).grid.matches(grid)
    assert np.array_equal(read_scan(path).array, scan.array)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_other_number_types_give_the_same_units(tmp_path, dtype):
    scan = small_scan()
    write_image(Volume(scan.array.astype(dtype), scan.grid), path := tmp_path / "ct.nii.gz")
    assert read_scan(path).array.dtype == np.int16
    assert_same(read_scan(path), scan)


def test_a_fourth_axis_of_one_is_a_volume_and_of_two_is_not(tmp_path):
    image = to_image(small_scan())
    sitk.WriteImage(sitk.JoinSeries([image]), tmp_path / "one.nrrd")
    sitk.WriteImage(sitk.JoinSeries([image, image]), tmp_path / "two.nrrd")
    assert_same(read_scan(tmp_path / "one.nrrd"), small_scan())
    with pytest.raises(InputError, match="not one 3D volume"):
        read_scan(tmp_path / "two.nrrd")


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("kept", [0, 0.1, 0.6, 0.97])
def test_a_truncated_file_is_refused_by_name(tmp_path, ending, packed, kept):
    sitk.WriteImage(to_image(small_scan()), path := tmp_path / f"cut{ending}", packed)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cut{ending}"):
        read_scan(path)


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".mha"])
def test_a_damaged_packed_file_is_refused(tmp_path, random, ending):
    grid = random_grid(random, (64, 64, 40))
    scan = Volume(random.integers(-100, 100, grid.shape).astype(np.int16), grid)
    write_image(scan, path := tmp_path / f"bad{ending}")
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 16] = random.bytes(16)
    path.write_bytes(data)
    with pytest.raises(InputError, match="bad"):
        read_scan(path)


def test_nifti_packed_in_pieces_is_whole(tmp_path):
    write_image(small_scan(), tmp_path / "ct.nii")
    data = (tmp_path / "ct.nii").read_bytes()
    (tmp_path / "two.nii.gz").write_bytes(gzip.compress(data[:900]) + gzip.compress(data[900:]))
    assert_same(read_scan(tmp_path / "two.nii.gz"), small_scan())


def test_nifti_without_orientation_is_refused(tmp_path):
    write_image(small_scan(), path := tmp_path / "ct.nii")
    data = bytearray(path.read_bytes())
    data[252:256] = bytes(4)
    path.write_bytes(data)
    with pytest.raises(InputError, match="left cannot be told from right"):
        read_scan(path)


@pytest.mark.parametrize(("scale", "offset"), [(1, 1024), (0.1275, 127.5), (5e-4, 0.5), (2e-3, 0)])
def test_rescaled_values_are_refused(tmp_path, scale, offset):
    scan = small_scan()
    write_image(Volume(scan.array * float(scale) + offset, scan.grid), path := tmp_path / "ct.nrrd")
    with pytest.raises(InputError, match="not Hounsfield units"):
        read_scan(path)


def test_dicom_in_any_orientation(tmp_path, random):
    scan = reoriented(small_scan(), *ORIENTATIONS[random.integers(48)])
    assert_same(read_scan(write_dicom(scan, tmp_path)), small_scan())


def test_a_tilted_gantry_keeps_its_true_geometry(tmp_path):
    tilted = moved(small_scan(), TILT)
    assert_same(read_scan(write_dicom(tilted, tmp_path / "dicom")), tilted)
    write_image(tilted, tmp_path / "tilted.nrrd")
    assert_same(read_image(tmp_path / "tilted.nrrd"), tilted)
    with pytest.raises(InputError, match="tilted gantry"):
        write_image(tilted, tmp_path / "tilted.nii.gz")


def test_scouts_and_other_files_beside_a_series_are_passed_over(tmp_path):
    write_dicom(small_scan(), tmp_path)
    write_dicom(small_scan(1), tmp_path, "scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_dicom(small_scan(2), tmp_path, "mr", Modality="MR")
    (tmp_path / "notes.txt").write_text("hello")
    assert_same(read_scan(tmp_path), small_scan())


@pytest.mark.parametrize(("series", "cause"), [("1.2.3", "one position"), ("1.2.4", "several CT")])
def test_two_volumes_in_a_folder_are_never_interleaved(tmp_path, series, cause):
    write_dicom(small_scan(), tmp_path, "a", "1.2.3")
    write_dicom(small_scan(1), tmp_path, "b", series)
    with pytest.raises(InputError, match=cause):
        read_scan(tmp_path)


def test_a_missing_slice_is_refused(tmp_path):
    (write_dicom(small_scan(), tmp_path) / "slice3").unlink()
    with pytest.raises(InputError, match="missing"):
        read_scan(tmp_path)


@pytest.mark.parametrize("kept", [150, 450, -50])
def test_a_truncated_slice_is_refused_by_name(tmp_path, kept):
    path = write_dicom(small_scan(), tmp_path) / "slice3"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="slice3"):
        read_scan(tmp_path)


def test_folders_of_scans_are_searched(tmp_path):
    series = write_dicom(small_scan(), tmp_path / "b" / "series")
    for name in ("a.nii.gz", "a.seg.nrrd", "._a.nii.gz", "b/segmentations/liver.nii.gz"):
        write_image(small_scan(), tmp_path / name)
    assert find_scans([tmp_path, series]) == [tmp_path / "a.nii.gz", series]
