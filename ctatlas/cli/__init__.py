"""The `ctatlas` command. It parses and prints, and computes nothing."""
