"""The format of a run folder, which is all that capture and analysis share. docs/formats.md describes it.

    files                      every file's name
    cell, records, manifest    what the files hold
    tensors                    the manifest's table of a model's tensors
    load, load_requests        the same for a load on a server
    watch_record, watched      what a watched server said of itself, and its metrics over time
    steplog, steplog_reader    what our hook records inside a server
    steplog_parts              that log in parts, as a server leaves it on; `watched_steps` reads a watch's copy
    courses                    each request's way through the steps
    replicas                   that server's engines, if it has several
    speculation, produced      how an engine speculated, and the tokens that a generation's steps then produced
    compilations               when that server compiled kernels
    routing, backends          the experts that its traced steps touched, and the kernels that it chose
    profile, engines           what a run was asked to do, and what each engine can do
    limits                     an engine's limits in common words; `vllm_limits` and `sglang_limits` read them
    command                    a server's command line; `vllm_command` and `sglang_command` have each parser's rules
    draft_flags                the arguments in it by which the server speculates
    range_names                how a trace names scenarios and steps
    columns                    how a record's fields are found in a file of any release
    folder, rows, validation   writing, reading and checking

`profile` and `validation` import pydantic, so code that a bare trace runs imports them late.
"""
