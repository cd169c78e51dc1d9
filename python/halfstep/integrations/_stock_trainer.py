"""Teaches the stock Trainer `optim="halfstep_adamw"`. transformers has no entry point for that.

These functions run while transformers is being imported, and for runs that do not use halfstep. So
the adapter is imported, and an unfit version refused, only when a trainer asks for halfstep.
"""

import functools
import inspect
import logging
import sys
from typing import Any

from halfstep import integrations
from halfstep.integrations import _common, _optim_args
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.state_dict import pickled_as_str


def add_names() -> None:
    """Adds a member to `OptimizerNames` for each rule."""
    names = _find("training_args", "OptimizerNames")
    for value in _optim_args.rules() if names is not None else ():
        if value in names._value2member_map_:
            continue
        member: Any = str.__new__(names, value)
        member._name_, member._value_, member.__objclass__ = value.upper(), value, names
        # As a member, it would keep training_args.bin from loading without halfstep.
        member.__reduce_ex__ = lambda _, value=value: pickled_as_str(value)
        type.__setattr__(names, member._name_, member)
        names._member_names_.append(member._name_)
        names._member_map_[member._name_] = names._value2member_map_[value] = member


def patch_trainer() -> None:
    """Has a trainer that asks for halfstep take on the adapter as a base class."""
    stock = _find("trainer", "Trainer")
    if stock is None or getattr(stock, "_knows_halfstep", False):
        return
    initialize, choose = stock.__init__, stock.get_optimizer_cls_and_kwargs
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError:
            given = {}  # The stock constructor says what is wrong.
        if _asks_for_halfstep(given) and not isinstance(self, integrations.Trainer):
            self.__class__ = _adapted(self.__class__)
        initialize(self, *args, **kwargs)

    @functools.wraps(choose)
    def get_optimizer_cls_and_kwargs(args: Any, *more: Any, **keywords: Any) -> Any:
        if (rule := _optim_args.rule_named_by(args)) is None:
            return choose(args, *more, **keywords)
        own = _optim_args.checked(rule, _optim_args.parse(args.optim_args))
        return rule, _optim_args.merged(_optim_args.settings_for(rule, args), own)

    stock.__init__ = __init__
    stock.get_optimizer_cls_and_kwargs = staticmethod(get_optimizer_cls_and_kwargs)
    stock._knows_halfstep = True


def _find(module: str, name: str) -> Any:
    found = getattr(sys.modules[f"transformers.{module}"], name, None)
    if found is None:
        logging.getLogger("halfstep").warning(
            "This transformers has no %s.%s, so `optim` cannot name halfstep's optimizers. It is "
            "known to work with transformers 5.27.",
            module,
            name,
        )
    return found


def _asks_for_halfstep(given: dict[str, Any]) -> bool:
    optimizer, *_ = given.get("optimizers") or (None,)
    kind, *_ = given.get("optimizer_cls_and_kwargs") or (None,)
    return (
        _optim_args.rule_named_by(given.get("args")) is not None
        or (optimizer is not None and bool(_common.halfstep_ones([optimizer])))
        or (isinstance(kind, type) and issubclass(kind, Optimizer))
    )


@functools.cache
def _adapted(kind: type) -> Any:
    # The name is kept, since model cards and logs show it.
    members = {"__module__": kind.__module__, "__doc__": kind.__doc__}
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, (integrations.Trainer, kind), members)
