"""The run folder: its record, tables, checkpoints and identity."""
