"""All of Paddle that a hook could replace. It does not import the package, so that it can watch that import."""

import sys

import paddle

FLAG = "FLAGS_new_executor_sequential_run"


def snapshot():
    """By owner and name: the functions, descriptors and lists of Paddle's modules, and of the classes in them."""
    found = {("flags", FLAG): (paddle.get_flags(FLAG)[FLAG],)}
    for module_name, module in list(sys.modules.items()):
        # The generator of names is callable, and each guard swaps it.
        if module_name.split(".")[0] == "paddle" and not module_name.endswith("unique_name"):
            for name, value in list(vars(module).items()):
                _record(found, module_name, name, value)
                if isinstance(value, type):
                    for key, member in vars(value).items():
                        _record(found, type.__repr__(value), key, member)
    return found


def _record(found, owner, name, value):
    if type(value) is list:
        found[owner, name] = tuple(value)
    elif callable(value) or hasattr(type(value), "__get__"):
        found[owner, name] = (value,)


def changes(before, after):
    """The names that were replaced, added or removed, except by the import of a further module."""
    owners = {owner for owner, _ in before}
    return {
        name
        for owner, name in before.keys() | after.keys()
        if owner in owners and _ids(before.get((owner, name))) != _ids(after.get((owner, name)))
    }


def _ids(values):
    return None if values is None else [id(value) for value in values]
