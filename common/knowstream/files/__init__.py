"""Reading and writing files: users' tables and texts in, Parquet and CSV out."""
