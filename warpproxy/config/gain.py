"""[gain]: the control group, and what is done with what it shows."""

import re
from typing import Annotated, Self

from pydantic import Field, PlainValidator, model_validator

from warpproxy.config.section import Section


def _parse_percent(value: object) -> float:
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,2})?)\s*%?", str(value).strip())
    if not match or float(match[1]) > 100:
        raise ValueError(f"{value!r} is not a percentage from 0 to 100, such as 10 or 0.25")
    return float(match[1])


class GainConfig(Section):
    holdout: Annotated[float, PlainValidator(_parse_percent)] = 0
    #: Bypass networks where the holdout shows that the proxy is slower.
    bypass_slower: bool = False
    #: How long such a bypass lasts.
    retry_after_s: float = Field(default=3600, ge=1, le=30 * 86400)

    @property
    def has_two_groups(self) -> bool:
        return 0 < self.holdout < 100

    @model_validator(mode="after")
    def _refuse_bypass_without_evidence(self) -> Self:
        if self.bypass_slower and not self.holdout:
            raise ValueError("bypass_slower acts on what a holdout shows: set holdout, such as 10")
        return self
