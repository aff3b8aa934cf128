"""What is built on the scripts: the command, the report, pictures and the notebook's functions."""
