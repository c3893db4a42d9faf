"""Everything after capture: a pure function of a run folder or a trace. Imports nothing from the capture side.

Read `pipeline` first, which has the whole order, and `schema.summary` for its result. A part imports only from the
lines below its own:

    api, outputs                    the doors: DataFrames, and the files of `harness analyze`
    report, compare                 what is drawn from summaries
    pipeline                        evidence to a summary
    diagnosis, studies, timeline    what the figures mean
    cells                           the figures of each workload
    evidence                        finds and reads the inputs
    energy, roofline                joules, and the hardware's limits
    trace, powerlog                 the two readers
    schema, runfolder, base         result types, the folder's format, helpers
"""
