"""An optimizer's choices by name, such as which parameters decay, kept as they were meant when a name gains `.dist`.

Its function may know a parameter by either name. One that it does not know gets its answer for all others, so the
answer that differs from that is the one that was meant.
"""

from collections.abc import Callable
from typing import Any

from . import optimizers, parameters

# AdamW's take a name and a parameter, and Lamb's a parameter.
_CHOICES = ("_apply_decay_param_fun", "_lr_ratio", "_exclude_from_weight_decay_fn")
_UNKNOWN = "?"


class _ByEitherName:
    def __init__(self, choose: Callable[[Any], Any]) -> None:
        self.choose = choose

    def __call__(self, subject: Any) -> Any:
        name = subject if isinstance(subject, str) else subject.name
        original = parameters.name_before(name)
        if original == name:
            return self.choose(subject)
        now, before = self._ask(subject, name), self._ask(subject, original)
        if now is LookupError or before is LookupError:
            return self.choose(subject) if before is LookupError else before
        return before if now != before and now == self._ask(subject, _UNKNOWN) else now

    def _ask(self, subject: Any, name: str) -> Any:
        """The class LookupError stands for a name that the function does not know."""
        try:
            if isinstance(subject, str):
                return self.choose(name)
            own, subject.name = subject.name, name
            try:
                return self.choose(subject)
            finally:
                subject.name = own
        except (LookupError, ValueError):
            return LookupError


def follow_names(optimizer: Any, *, of_parameters: bool) -> None:
    """The values of a program cannot be renamed, so there only the choice that takes a name is followed."""
    settings = vars(optimizers.inner_of(optimizer))
    for attribute in _CHOICES if of_parameters else _CHOICES[:1]:
        if callable(choose := settings.get(attribute)) and not isinstance(choose, _ByEitherName):
            settings[attribute] = _ByEitherName(choose)
