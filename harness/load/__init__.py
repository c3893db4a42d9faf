"""Loads a live, OpenAI-compatible server and records every request. docs/load.md describes it.

    settings, run              what is asked for, and the run from start to end
    address, server, observer  where the server is; the life of one that we start, and what we see inside it
    handshake, prompts         what the server accepts, and requests that suit it
    plan, preview              the run's loads, and what `--dry-run` prints of them
    sweep                      the loads in their order, a search's probes among them
    inputs                     its prompt file or replay, and their digests
    measuring, metrics         one load, from its warm-up to its traced window; the server's own figures meanwhile
    metrics_page               each engine's names for those; `metrics_spans` has what changed between two readings
    compiling                  whether the server stopped to compile a kernel during it
    stage, tally               one stage of a load while it runs, and the count of its requests
    sharing, overflow          what a prompt shares with earlier ones; whether a history fits the context
    liveness                   whether a server that gives no tokens has hung
    client                     the processes that send
    greedy                     answers to fixed prompts, which a tuning compares

Which requests go when is in `harness.analysis.traffic`.
"""
