"""Work units and the run folder."""
