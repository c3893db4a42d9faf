"""The variables by which a run tells the processes that it starts what is expected of them.

The last two are set by users.
"""

RUN_DIR = "HARNESS_RUN_DIR"  # the run folder, as an absolute path
TRACE_STEPS = "HARNESS_TRACE_STEPS"  # "1" where nsys is to see the steps of the user's command
TRACE_TO_EXIT = "HARNESS_TRACE_TO_EXIT"  # "1" under `harness profile --nsys -- COMMAND`, which has no windows
RECORD_STEPS = "HARNESS_RECORD_STEPS"  # "1" under `harness load -- COMMAND`
RAY_REPORTS = "HARNESS_RAY_REPORTS"  # set by the vLLM engine: how the reports of Ray's workers are to be named
CLIENT_ID_ARGUMENT = "harness_request_id"  # no variable: the key under which our client names a request to our hook
STEP_LOG = "HARNESS_STEP_LOG"  # a folder in which a server keeps its latest steps, for `harness watch`
STEP_LOG_MB = "HARNESS_STEP_LOG_MB"  # the cap on that folder
