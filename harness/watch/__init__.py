"""Watches a server that is in use, and sends it nothing but GET requests. docs/watch.md describes it.

    settings, run   what is asked for, and the watch from start to end; `api` offers it to Python
    server          whether the server has metrics, and what it says of its own limits
    loop            the readings, at a pace that keeps the watcher cheap
    steps           copying the server's step log into the run folder
    started, keeper a server that the watch starts, and the process that keeps its output
    live            what the terminal shows meanwhile

`harness.load.metrics` reads the page, and `harness.analysis.serving.watched` the record.
"""
