"""Which SGLang releases the hook understands."""

from harness.engines.layout import KnownLayout

SGLANG = KnownLayout(
    "SGLang",
    oldest=(0, 5, 16),
    newest=(1, 0),
    remedy="Install a release from 0.5.16 to 1.0 (pip install 'sglang>=0.5.16,<1.1'), or upgrade harness.",
)
