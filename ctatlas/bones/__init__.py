"""The tetrahedral bone atlas: meshing, density, fitting and the bootstrap."""
