"""Run a callable at bucketed sizes: record it once for each, then replay."""
