"""What things are: grids, volumes, transforms, structures, atlases and settings."""
