"""The processes that do nothing but send requests and time their answers, so that nothing else delays a time stamp.

    pool, messages    the parent's side: how many there are, and what passes to and from them
    process           one of them, from its start to its last report
    loops             when the next request leaves: a new kind of traffic adds its loop here
    drafts, sending   the requests' bodies, written ahead; sending one, and making its row
    talk              an open conversation: its history, and its next turn
    request, stream   one request over HTTP, and whether its answer is whole
    events, tokens    the API's events among a stream's lines; how many tokens came, and in which chunks
    textsize          the most tokens that a chunk's text can hold

A sending process imports all of these but `pool`, and `harness.load.prompts`, so those stay light.
"""
