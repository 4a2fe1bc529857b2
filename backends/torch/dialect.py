"""How generated PyTorch code is spelled."""

from isolayer.backends.codegen.dialect import Dialect

_MODULE_ATTRIBUTES = """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda double
    dump_patches eval extra_repr float get_buffer get_extra_state get_parameter get_submodule half
    ipu load_state_dict modules mtia named_buffers named_children named_modules named_parameters
    parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad _apply _buffers _load_from_state_dict _modules _parameters _placement _version
"""
_RESERVED = frozenset(_MODULE_ATTRIBUTES.split())
# To round integers is to hand them on.
_VIEW_OPS = """
    astype broadcast_to diagonal einsum index moveaxis permute_dims reshape stop_gradient
    ceil floor round trunc
"""
_AUTOCAST_OPS = """
    attention conv conv_transpose conv_with_bias einsum linear masked_product matmul top_k_product
"""
_FULL = "torch.full((), number, dtype=DTYPE, device=DEVICE)"

DIALECT = Dialect(
    backend="torch",
    framework="PyTorch",
    imports={"torch": "import torch", "nn": "from torch import nn"},
    reserved=_RESERVED,
    reserved_keys=_RESERVED | {"clear", "forward", "items", "keys", "pop", "update", "values"},
    tensor_type="torch.Tensor",
    named_dtype="torch.{}",
    int_dtype="torch.int64",
    wide_dtype="torch.promote_types(dtype, torch.float32)",
    scalar=_FULL,
    large_scalar="torch.full((), number, dtype=torch.float64, device=DEVICE).to(DTYPE)",
    array="torch.tensor(values, dtype=DTYPE, device=DEVICE)",
    size_as_scalar=_FULL,
    trainable="nn.Parameter({array})",
    buffer="nn.Buffer({array})",
    unsaved_buffer="nn.Buffer({array}, persistent=False)",
    constant="nn.Buffer({array}, persistent=False)",
    sequence="nn.ModuleList({})",
    mapping="nn.ModuleDict({})",
    snapshot="iso.snapshot(field)",
    snapshot_once="iso.snapshot_once(layer, field)",
    read_as_result="field.clone()",
    view_ops=frozenset(_VIEW_OPS.split()),
    named_result="iso.unless_exporting(result)",
    assign="iso.assign(field, value)",
    assign_once="iso.assign_once(layer, field, value)",
    writes_in_place=True,
    records_only_what_runs=True,
    autocast_ops=frozenset(_AUTOCAST_OPS.split()),
)
