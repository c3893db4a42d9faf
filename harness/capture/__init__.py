"""A run as a library call: measure into a run folder, then analyze it.

Read `runs` (the door), then `sweep` (the timed and the traced pass) and `recording` (the folder, kept true whatever
ends the run). They use `preflight` (checks, and `harness doctor`), `machine` and `sweep_energy` (joules during a run).
`preview` is --dry-run, `command_power` is a command under the power monitor alone, and `first_look` fits the default
run to the GPU. `hook_reports` reads what our hook says from a vLLM that the user's command starts.
"""
