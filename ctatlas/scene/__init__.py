"""Slicer's nodes to and from files, and the command as a child process. No Qt."""
