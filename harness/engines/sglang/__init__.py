"""SGLang with its defaults left on. SGLang imports this package in every process, for the plugin, so it stays light.

Read `engine` first: it drives `sglang.Engine` in our worker. The rest, in the order in which it uses them:

- `layout`: which releases are understood. `arguments`: a profile as the arguments of `Engine`.
- `processes`: starting SGLang, asking its schedulers, and why it died.
- `inside/`: what marks and times the steps in those schedulers, and describes them for the manifest.

`plugin` is the other way in: SGLang's entry point, which has `install` hook a user's own script or server.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.analysis.runfolder.profile import Profile
    from harness.engines import Engine


def load(profile: "Profile", traced: bool) -> "Engine":
    from harness.engines.sglang.engine import SglangEngine

    return SglangEngine(profile)


def check_settings(profile: "Profile") -> None:
    from harness.engines.sglang import arguments

    arguments.check_settings(profile)
