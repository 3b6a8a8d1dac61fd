"""Progress reports and threads."""
