"""Cross-validation, reports and the demo."""
