"""`harness` as a later release would have it: `python later_release.py ARGUMENTS...`.

Every record has more fields, and every part of a load's manifest one more key. Nothing else is changed.
"""

import collections
import dataclasses
from typing import Literal

from harness.analysis.runfolder import load, manifest, records, steplog

NEW_FIELDS = {
    "later_count": (int, 7),
    "later_ns": (int | None, None),
    "later_share": (float, 0.5),
    "later_flag": (bool, True),
    "later_choice": (Literal["a", "b"] | None, None),
    "later_text": (str | None, None),
}
NEW_KEYS = {
    load.RecordedLoadSettings: "load.settings",
    load.ServerInfo: "load.server",
    load.LoadEntry: "load.loads",
    load.ServerMetrics: "load.loads.metrics",
    load.ClientHealth: "load.loads.client",
}


def grow(module, name, new):
    old = getattr(module, name)
    if dataclasses.is_dataclass(old):
        grown = dataclasses.make_dataclass(name, [(key, *new[key]) for key in new], bases=(old,), frozen=True)
    else:
        defaults = [*old._field_defaults.values(), *(default for _, default in new.values())]
        grown = collections.namedtuple(name, [*old._fields, *new], defaults=defaults)
        grown.__annotations__ = old.__annotations__ | {key: hint for key, (hint, _) in new.items()}
    grown.__module__ = module.__name__
    setattr(module, name, grown)


def main():
    for name in ("Step", "Request", "Repeat"):
        grow(records, name, NEW_FIELDS)
    for name in ("StepRow", "RequestRow", "ChangeRow"):
        grow(steplog, name, NEW_FIELDS)
    grow(load, "LoadRequest", NEW_FIELDS)
    for section, path in NEW_KEYS.items():
        section.__annotations__["later_key"] = int
        section.__required_keys__ |= {"later_key"}
        manifest.LATER_SETTINGS.setdefault(path, {})["later_key"] = 1

    from harness import cli
    from harness.load import settings

    grow(settings, "LoadSettings", {"later_key": (int, 1)})
    cli.main()


if __name__ == "__main__":
    main()
