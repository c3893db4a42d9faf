"""A run as a library call: measure into a run folder, then analyze it.

Read `runs` (the door), then `sweep` (the timed and the traced pass) and `recording` (the folder, kept true whatever
ends the run). They use `preflight` (checks, and `harness doctor`), `machine` and `metering` (joules during a run).
`preview` is --dry-run, `metered` is a command under the power monitor alone, and `first_look` fits the default run
to the GPU. `hooked` is our side of the hook in a vLLM that the user's command starts.
"""
