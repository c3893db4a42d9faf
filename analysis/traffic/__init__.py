"""Which requests a load has, how long they are and when they come. Nothing here sends one.

The settings and their seed alone decide, so two servers, or a server and a simulation, can be given the same traffic.

    settings              what is asked for, with its defaults and checks
    recorded, entries     those settings, and the loads that they call for, as a manifest keeps them
    source                the traffic of each load, from those settings: start here
    arrivals, lengths     when requests come, and their sizes
    conversations, reuse  a conversation's turns and their text; how much of a prompt an earlier request had
    covering              a warm-up over the sizes of step that a load will have
    replay, replay_cells  a record of real traffic, and its times and counts as people write them
    replay_time           which of its columns has those times
    replay_unit           their unit
    replay_sessions       its conversations
    replay_run            a run's own requests as traffic again
    replay_watch          those of a watch
    refind                the file that a run replayed, found again
    calibration           the loads that show a prediction every kind of step

A process that sends requests imports `arrivals` and `lengths`, so those two need only the standard library.
"""
