"""Raw files and data sets, read as rows."""
