"""Everything after capture: a pure function of a run folder or a trace. Imports nothing from the capture side."""
