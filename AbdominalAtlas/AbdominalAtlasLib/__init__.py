"""The panel and logic of the AbdominalAtlas module."""
