"""Predicts a server under traffic and settings that did not run, from a model that is fitted to runs that did.

Start at `whatif`, which needs nothing above `serving`:

    fitted = FittedRun.of(evidence, serving)                   or FittedRun.read(folder); raises CannotSimulate
    plan = TrafficPlan.of_run(run, serving)                    the loads that ran; or TrafficPlan.of(traffic_settings)
    rows = WhatIf(fitted.model, {"max-num-seqs": 16}, slo).rows(plan)    its `loads` and `capacity`, unless `unseen`

Below that:

    samples = RunSamples.of(evidence, analyze_loads(evidence, manifest))    raises CannotSimulate
    model = fit_model([samples, ...])                                       or of samples.without([name])
    settings = with_changes(model.settings, {"max-num-seqs": 16})           raises UnknownSetting, RefusedSettings
    simulation = simulate(model, traffic, settings, replicas=2, router="least-loaded", seed=0, keep_steps=True)
    evidence = as_evidence([SimulatedLoad(entry, simulation)], label)       for `analyze_loads`, like any load run

Look at `simulation.coverage` first: with any `unseen` kind of step, no figure may be given. A search needs only its
`latencies`, `energy_j` and `duration_s`. Keep steps only where causes are wanted, since their log grows with the
simulated time; without them the evidence is that of a server with no hook. `planned` has `predict_loads` and
`hold_out`, which set predictions beside a run's measured loads.

    engines               the table of those that are simulated
    settings, changes     the engine's settings in a run; others, by the names of its flags, read by `flag_values`
    vllm_changes          what vLLM derives from those, and refuses; likewise `sglang_settings` and `sglang_changes`
    samples               a run's steps, requests and joules, as they are fitted
    fleet                 a measured server of several replicas, as samples of one
    model                 the fit, whose parts are these, all by `leastsquares`:
    gputime, hosttime     a step on the GPU; on the host, and the two together
    frontend, power       the ways to and from the engine; the joules
    answers               how much of an answer the next turn can hit
    scheduler             which tokens each step computes: what `vllm_scheduler` and `sglang_scheduler` share
    prefixes              vLLM's prefix cache. SGLang's is `sglang_radix`, and `sglang_admission` has its reserves
    drafts, drafting      what speculation changes in the settings; its part of the model
    traced_draft          the draft's cost, from a trace
    acceptance, course    how many drafted tokens hold; a speculating decode's steps
    drafting_scheduler    the scheduler of a server that speculates, and in `draftlog` what is kept of its decodes
    payoff                whether speculation pays, and above which acceptance
    prefill_price         what a prefill token costs by the model, for the worth of the cache's hits
    stepcost              what the scheduled step costs, by the model
    replica, tally        one engine in simulated time; what is kept of its steps, and in `spanlog` of its requests
    client, router        when each request and turn is sent, and to which replica
    simulation            all of these together, and the result
    coverage, beyond      what a simulation needs beyond what was measured; that in words
    loadrun               simulations as the evidence of a load run
    planned               the traffic of loads that ran, and their predictions
    watched               the traffic of a watch
    plan, whatif          a prediction's traffic; its rows and capacity
    heldout, margins      the model's error, from loads that it was not fitted to; the intervals that follow
    stretch               a load's steps and margins, from a part of it where it is long
    searches, sizing      the fewest replicas, and the intervals of searches; a day's kWh and cost
    marked                what the analysis of a prediction adds to a load's, and leaves out
"""
