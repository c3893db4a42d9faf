"""SGLang calls `register` in each of its processes wherever harness is installed. Unless asked, it does nothing."""

from harness.engines.plugins import take_orders


def register() -> None:
    named, recorded = take_orders()
    if named or recorded:
        from harness.engines.sglang.install import install

        install(named=named, recorded=recorded)
