"""Reading and writing scans, labels, cohorts, transforms and atlases."""
