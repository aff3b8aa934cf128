"""What users call: options, a script's `step`, the `knowstream` command and the notebook's API."""
