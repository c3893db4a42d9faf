"""Draws a summary: in the terminal, as Markdown, as a page and as plots. Nothing here measures or judges."""
