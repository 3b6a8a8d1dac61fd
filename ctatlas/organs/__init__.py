"""The probabilistic organ atlas: building it and segmenting with it."""
