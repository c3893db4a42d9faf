"""The few sentences to read first.

`of_batch` has those of a sweep or a trace, `of_study` of a study, and `of_load` of a load run, whose first is the
`slo_answer`, or at fixed rates the `capacity_answer`, with what `of_streams` must add. `of_phase` words one phase's
verdict, for a batch and a load's traced window alike. `of_prediction` puts a prediction's answer and error around them.
`of_speculation` says whether a load's drafts pay, and `of_ranks` which rank keeps the others waiting. `of_watch`
has those of a server that only its metrics tell of, and `of_headroom` what any watch says of room for more.
`of_cache` says what a load's prefix cache was worth, and how its conversations went.
`of_replicas` says how a server's engines shared a load.
"""
