"""Draws the result of `harness tune`. `render` has the formats, made of the tables and charts in `blocks`."""
