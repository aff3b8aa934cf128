"""The papers' claims and the report's page. Nothing here needs a model."""
