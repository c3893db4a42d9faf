"""Describes a model, counts the least work that a step of it needs, and sets that against the GPU's peaks.

layout                       a counted model: layers, matrices, caches
work, peaks                  a step's FLOPs and bytes by operator; what a GPU can do
model                        makes a layout, from the rest in this order:
checkpoint, shapes           what `--model` names; the built-in configs
config                       a config's keys and defaults
architecture, mixers         the matrices' shapes
precision                    their widths; for a quantized checkpoint from:
quantization, schemes        which scheme a module has, and a scheme's width
spellings, modules           a module's names in its checkpoint, and the lists that they are matched against
patterns                     one regular expression of such a list
tensors                      corrections from the real tensors
draft                        the model that drafts for a speculating one
module_operators             the operator of a module, for its tensors and for its range in a trace
assumptions                  all of that in words, for the report
"""
