"""Loads a live, OpenAI-compatible server and records every request. docs/load.md describes it.

    settings, run              what is asked for, and the run from start to end
    address, server, observer  where the server is; the life of one that we start, and what we see inside it
    handshake, prompts         what the server accepts, and requests that suit it
    plan, traffic, replay      which requests go when; `preview` prints it
    series, capacity           the loads in their order, and which rate comes next
    loading, metrics           one load, watched from outside
    senders, sender, stream    the processes that send, and one request's answer
    greedy                     answers to fixed prompts, which a tuning compares

A sender process imports only `sender`, `stream`, `traffic` and `prompts`, so those stay light.
"""
