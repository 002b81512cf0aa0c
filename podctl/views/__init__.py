"""Everything that is drawn: tables, the dashboard, progress displays, logs and the report."""
