"""The patch, the launcher's start-up file, and the report."""
