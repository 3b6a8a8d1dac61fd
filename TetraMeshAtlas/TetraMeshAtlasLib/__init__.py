"""The panel and logic of the TetraMeshAtlas module."""
