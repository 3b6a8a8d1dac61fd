"""The widgets that both Slicer modules share."""
