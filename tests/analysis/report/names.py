# Markup to HTML, rich, matplotlib, plotly and Markdown, and short enough that no label cuts it.
AWKWARD = "</script><b>[red]$x^2$%{x}a|b"
