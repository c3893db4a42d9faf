"""A watched server's row of `loads` and its periods, from its metrics.

run          the order, and what comes out
histograms   percentiles, and the share within an SLO, as far as buckets tell them
figures      what a span of time shows, be it a period or the whole watch
periods      cutting the watch into periods, and which is the worst
causes       where the time goes, and the limit that binds
row          the row of `loads`
notices      restarts, missed readings, a balancer and the like
of_steps     whether its steps are all there, and the periods from them; `serving.watched_loads` has their row
"""
