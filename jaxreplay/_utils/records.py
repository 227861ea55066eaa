"""`Record`, the base class of the library's pytrees, and its registration with Flax.

`import jaxreplay` must not load Flax, so registration waits for the first `init` or an import of
`dqn`. For the same reason `Record` is built on `jax.tree_util`, not on `flax.struct`.
"""

import dataclasses
import functools
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from jaxreplay._utils import formatting

_unregistered_classes: list[type] = []
_is_flax_loaded = False


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Record:
    """Makes each subclass a frozen dataclass and a pytree, which prints shapes, not arrays.

    A field with `metadata={"static": True}` belongs to the pytree's structure.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, repr=False)(cls))
        _unregistered_classes.append(cls)
        if _is_flax_loaded:
            register_with_flax()

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __repr__(self) -> str:
        return formatting.format_text_table(*describe_record(self))

    def _repr_html_(self) -> str:
        return formatting.format_html_table(*describe_record(self))


def describe_fields(record: Record) -> tuple[str, list[formatting.Row]]:
    """Returns the title and the rows of a printed record: its class, and each leaf."""
    return type(record).__name__, formatting.format_leaf_rows(record)


def register_with_flax() -> None:
    """Registers every record class with `flax.serialization`, including those defined later."""
    from flax import serialization

    def to_state_dict(record: Record) -> Any:
        return serialization.to_state_dict(_get_dynamic_fields(record))

    global _is_flax_loaded
    _is_flax_loaded = True
    while _unregistered_classes:
        cls = _unregistered_classes.pop()
        serialization.register_serialization_state(cls, to_state_dict, restore_record)


def _get_dynamic_fields(record: Any) -> dict[str, Any]:
    fields = (x.name for x in dataclasses.fields(record) if not x.metadata.get("static"))
    return {name: getattr(record, name) for name in fields}


def restore_fields(record: Any, state_dict: dict[str, Any]) -> Any:
    """Returns `record` with the leaves in `state_dict`, which must have the same shapes."""
    from flax import serialization

    fields = serialization.from_state_dict(_get_dynamic_fields(record), state_dict)
    restored = record.replace(**fields)
    # Flax accepts arrays of any shape, and a buffer of another size would read the wrong slots.
    for (path, old), new in zip(
        jax.tree.leaves_with_path(record), jax.tree.leaves(restored), strict=True
    ):
        if np.shape(old) != np.shape(new):
            raise ValueError(
                f"{type(record).__name__}{jax.tree_util.keystr(path)} has shape {np.shape(new)} in "
                f"what was saved, but {np.shape(old)} in the target. Create the target with the "
                "arguments that the saved one had."
            )
    return restored


# A class whose printing or restoring needs a module that imports this one registers it here.
describe_record = functools.singledispatch(describe_fields)
restore_record = functools.singledispatch(restore_fields)
