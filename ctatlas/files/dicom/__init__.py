"""DICOM: CT series, RT Structure Sets and Segmentations. Import it late: pydicom loads slowly."""

import warnings

# Hospitals' files break the standard in small ways, and pydicom's complaints quote their values.
warnings.filterwarnings("ignore", module=r"(pydicom|highdicom)\.")
