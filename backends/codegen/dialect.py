"""How one backend's generated code is spelled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from isolayer.spec.ops.record import Spelling


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Strings with `{}` are format strings. The rest are spellings, as in an op's record."""

    backend: str
    framework: str
    imports: Mapping[str, str]  # each global name, and the line that imports it
    # Attributes of the base class, which no field or method may hide.
    reserved: frozenset[str]
    reserved_keys: frozenset[str] = frozenset()  # the same, for the keys of a dict of layers
    # By op name. These come before the spellings in the ops' own records.
    spellings: Mapping[str, Spelling] = field(default_factory=dict)

    tensor_type: str
    named_dtype: str
    float64_dtype: str | None = None  # where that one needs a check
    int_dtype: str
    wide_dtype: str  # over `dtype`
    scalar: str  # over `number`
    array: str  # over `values`, for a constant where there is no layer to hold it
    large_scalar: str | None = None  # where `scalar` refuses what float16 would round to inf
    size_as_scalar: str  # over `number`
    size_as_operand: str = "number"
    shape: str = "x.shape"
    rank: str = "x.ndim"

    trainable: str = "{array}"
    buffer: str = "{array}"
    unsaved_buffer: str = ""  # where that differs
    constant: str = "{array}"
    sequence: str = "{}"  # of a list of layers
    mapping: str = "{}"

    read_frozen: str | None = None  # in place of the next, for a buffer that `freeze` has fixed
    read_float_buffer: str = "field"  # may also use `path`
    snapshot: str = "field"  # a read that a later assignment must not change
    read_as_result: str = "field"  # so that the caller cannot change the field through it
    view_ops: frozenset[str] = frozenset()  # whose result can be written through to their operand
    named_result: str = "result"  # a method's named tuple
    assign: str  # over `field` and `value`
    # In place of those two, where activation checkpointing could not repeat a call. They may also
    # use `layer`.
    snapshot_once: str | None = None
    assign_once: str | None = None
    writes_in_place: bool = False  # a part of a buffer, with `iso.assign_at`
    # Those that the framework may compute in another dtype. A named one is kept from that.
    autocast_ops: frozenset[str] = frozenset()
    # Its eager autodiff would give no gradient, and not 0, to what an untaken branch uses.
    records_only_what_runs: bool = False
    mode_is_argument: bool = False  # `training=`, rather than `self.training`
    stateful_decorator: str | None = None  # for a method that assigns in evaluation mode
