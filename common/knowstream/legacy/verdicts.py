"""`knowstream.report.verdicts`."""

from knowstream.legacy.claims import as_released
from knowstream.report import claim_table

globals().update({n: as_released(v) for n, v in vars(claim_table).items() if n[0] != "_"})
