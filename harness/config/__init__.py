"""What to run.

Read `profilefile` (a file and flags become a Profile), then `plan` (its cells and their jobs), then `jobs` (what an
engine is asked). Engines turn a job into tokens with `prompts`, and a model's name into its files with `models`.
`promptfile` reads a file of prompts, `promptentry` one of its entries and `promptturns` its messages; `promptfields`
knows their names, `promptvalues` their text, and `promptchoice` which of them make the prompt. `promptdialogue` gives a
load its conversations. `keyhints` guesses what an unknown key meant. `locality` says whether a
server runs on this machine, and `server_config` reads its --config file.
"""
