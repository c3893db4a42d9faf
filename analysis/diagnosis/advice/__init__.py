"""Which settings to try, and the most that each could gain.

`levers` says which `setting` lifts each of an engine's limits: `engines` has those of `vllm`, `sglang` and `llamacpp`.
The evidence that a limit was met is apart, and names no engine: `of_step` has that of a phase's mean step, from its
`step_facts`; `of_batch` that of whole cells; and `of_load` that of a server's recorded steps. `hf` has the rules for
transformers. `of_speculation` has shorter drafts, or none, for a load at which they do not pay.
`of_cache` has what would get a load's missed hits back.
`of_watch` has the limit that a watched server's metrics show.
`end_to_end` says what a gain in some steps is worth to the whole. `merge/` fits a setting to the user's own.
`effect` predicts what it would do to a load, or to a `stretch` of a long one. `words` puts a piece of advice
into a sentence. `prefill_elsewhere` says what more GPUs for the prompts could do, where that matters.
"""
