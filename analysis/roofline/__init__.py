"""Describes a model, counts the least work that a step of it needs, and sets that against the GPU's peaks.

layout                       a counted model: layers, matrices, caches
work, peaks                  a step's FLOPs and bytes by operator; what a GPU can do
model                        makes a layout, from the rest in this order:
checkpoint, shapes           what `--model` names; the built-in configs
config                       a config's keys and defaults
architecture, mixers         the matrices' shapes
precision, modules           their widths
tensors                      corrections from the real tensors
module_operators             the operator of a module, for its tensors and for its range in a trace
assumptions                  all of that in words, for the report
"""
