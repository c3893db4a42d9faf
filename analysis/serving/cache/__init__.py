"""What a load's prefix cache is worth: the hits that were possible, those that happened, and why the rest did not.

No cache is simulated here; `predict/prefixes.py` does that, at one size. This follows the requests as they ran.

    requests     a load's requests, as its cache saw them
    tree         which tokens the requests have in common, from their `reuses` and `reusable_tokens`
    overtaking   who had each of those first, where the server took requests in another order than they were sent
    distances    who last held each of those, and how large a cache would have kept it
    misses       why each request missed what it did
    price        the time and the joules of a prefill token
    figures      the load's `cache`; `notable` says whether it is worth a word
    older        the pointers of a replay from before they were recorded
"""
