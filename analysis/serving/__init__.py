"""Analyzes the loads of a live server: latency, the SLO, the cause of each request's time, and its joules.

Read `slo` first.
"""
