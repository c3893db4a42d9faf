"""Which settings to try, and the most that each could gain.

`vllm` says which `setting` lifts each of that engine's limits. The evidence that a limit was met is apart: `of_step`
has that of a phase's mean step, `of_batch` of whole cells, and `of_load` of a server's recorded steps.
`words` puts a piece of advice into a sentence.
"""
