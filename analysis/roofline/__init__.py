"""Describes a model, counts the least work that a step of it needs, and sets that against the GPU's peaks.

Read `model` first: it finds a config (`shapes` has the built-in ones), and joins its `architecture` and `precision`.
`work` counts a step's FLOPs and bytes from those, and `peaks` has what a GPU can do.
"""
