"""Merges a change of an engine's settings into the user's own, so that the server starts and keeps the rest.

`runfolder.command` reads and writes a command line. `vllm` and `sglang` have the `rules` on what else must change with
a setting, in a command or a profile. `own_form` applies both to a piece of advice, and `harness tune` to its trials.
"""
