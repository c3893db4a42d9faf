"""A setting to try, and how it becomes a piece of advice."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.analysis.schema.diagnosis import Advice, Goal, SettingValue

WORTH_TRYING = 0.05


@dataclass(frozen=True)
class EngineSetting:
    """The fields of an `Advice` that do not depend on the evidence."""

    code: str
    value: SettingValue
    flag: str | None = None
    key: str | None = None
    alters_outputs: bool = False

    def advised(self, reason: str, helps: Sequence[Goal], max_gain: float | None) -> Advice:
        return Advice(
            code=self.code,
            flag=self.flag,
            key=self.key,
            value=self.value,
            reason=reason,
            helps=list(helps),
            max_gain=max_gain,
            alters_outputs=self.alters_outputs,
        )
