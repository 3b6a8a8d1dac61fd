"""Resampling, filtering and describing volumes."""
