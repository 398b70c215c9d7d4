"""What each PyTorch operation does to a gradient, by name.

A name is PyTorch's own without underscores at the ends, so `x + y`, `x.add_(y)` and `torch.add`
are all "add". "power" is `pow` with a small whole exponent, and a division by a number is "mul".
"overflowing_cast" is a cast to float16.
An operation that is not listed is handled by what it returns, and is measured.
"""

from gradproof.trace.records import CutKind


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SPELLINGS = {
    **{f"{side}{op}": op for side in "ri" for op in ("add", "sub", "mul", "div", "pow", "matmul")},
    **dict.fromkeys(("truediv", "rtruediv", "itruediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("floordiv", "rfloordiv", "ifloordiv"), "floor_divide"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "clip": "clamp",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
}

# Reads no values, so there is nothing to record.
METADATA_ONLY = _names("""
    shape size dim ndim ndimension numel nelement len dtype device layout stride storage_offset
    requires_grad is_leaf grad_fn version base names output_nr retains_grad element_size itemsize
    is_floating_point is_complex is_contiguous is_cuda is_cpu is_meta is_sparse is_sparse_csr
    is_nested is_quantized is_mps is_xpu is_mkldnn is_inference is_pinned is_shared get_device
    untyped_storage typed_storage storage nbytes hash repr reduce_ex setstate result_type
    register_hook register_post_accumulate_grad_hook backward_hooks retain_grad record_stream
    backward grad set_grad_enabled record_function_enter_new record_function_exit parse_to
    has_compatible_shallow_copy_type
""")

# Takes only the shape or type of its tensors, or of all but its first.
TEMPLATES = _names("""
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like
    new_zeros new_ones new_empty new_full new_empty_strided new_tensor new
""")
FIRST_ONLY = _names("to type_as view_as reshape_as expand_as resize_as")

# Each output comes from the input in the same position.
PAIRWISE = _names("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")

# Hands the values to Python.
ESCAPES = {
    "item": CutKind.ITEM,
    "tolist": CutKind.ITEM,
    "format": CutKind.ITEM,
    "to_float": CutKind.MATH,
    "to_complex": CutKind.MATH,
    "to_int": CutKind.DISCRETE,
    "to_index": CutKind.DISCRETE,
    "to_bool": CutKind.DISCRETE,
    "numpy": CutKind.NUMPY,
    "array": CutKind.NUMPY,
    "dlpack": CutKind.NUMPY,
}

# Builds a tensor from Python values.
CONSTRUCTORS = _names("""
    tensor as_tensor asarray new_tensor new from_numpy array_wrap scalar_tensor full full_like
    new_full linspace logspace arange
""")

CUT_KINDS = {
    "detach": CutKind.DETACH,
    "data": CutKind.DATA,
    "set_data": CutKind.DATA,
    "deepcopy": CutKind.COPY,
    **dict.fromkeys(CONSTRUCTORS, CutKind.CONSTRUCTOR),
}

# The collectives of torch.distributed. Gathers and exchanges take (output, input).
REDUCERS = _names("dist.all_reduce dist.reduce")
GATHERS = _names("dist.all_gather dist.all_gather_single dist.all_gather_into_tensor")
EXCHANGES = _names("""
    dist.all_to_all dist.all_to_all_single
    dist.reduce_scatter dist.reduce_scatter_single dist.reduce_scatter_tensor
""")
COLLECTIVES = REDUCERS | GATHERS | EXCHANGES | {"dist.broadcast"}

# Moves values about and changes none.
RESHAPES = _names("""
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as
    broadcast_to contiguous clone to type type_as float double half bfloat16 cpu cuda detach data
    overflowing_cast t T mT transpose permute movedim swapaxes
""")
SELECTIONS = _names("""
    getitem setitem select narrow split chunk unbind tensor_split gather take take_along_dim
    index_select masked_select index_put index_copy index_add scatter scatter_add masked_scatter
    masked_fill where diagonal tril triu pad pad_sequence roll flip repeat repeat_interleave copy
    embedding embedding_bag
""")
JOINS = _names("cat stack hstack vstack")
SUMS = _names("add sub")
UPDATES = SUMS | _names("addcdiv addcmul")
REDUCTIONS = _names("sum mean nansum nanmean")
SCALINGS = _names("mul div")
PRODUCTS = SCALINGS | _names("matmul mm bmm mv dot einsum addmm baddbmm addcmul outer")
MAGNITUDES = _names("pow power square abs norm linalg_norm linalg_vector_norm")

# Takes its data first and its weights after.
LAYERS = _names("""
    linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    batch_norm layer_norm group_norm instance_norm rms_norm prelu embedding embedding_bag
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    multi_head_attention_forward
""")

# Compares a prediction with a target.
LOSSES = _names("""
    mse_loss l1_loss smooth_l1_loss huber_loss cross_entropy nll_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits poisson_nll_loss gaussian_nll_loss ctc_loss soft_margin_loss
    cosine_embedding_loss cosine_similarity margin_ranking_loss hinge_embedding_loss dist cdist
    triplet_margin_loss pairwise_distance multi_margin_loss multilabel_soft_margin_loss
""")

# Its derivative is zero wherever it has one.
PIECEWISE_CONSTANT = _names("round floor ceil trunc fix sign sgn heaviside floor_divide")
DRAWS = _names("bernoulli poisson binomial")

ACTIVATIONS = _names("""
    relu relu6 leaky_relu elu selu celu gelu silu mish tanh sigmoid softplus log_sigmoid hardtanh
    hardswish hardsigmoid threshold clamp clamp_min clamp_max abs neg sin cos
""")
ELEMENTWISE = (
    SUMS
    | SCALINGS
    | ACTIVATIONS
    | _names("pow power square sqrt exp log log1p where minimum maximum")
)
# Gives a constant when the axis that it normalises has one element.
NORMALISERS = _names("softmax log_softmax softmin layer_norm")

# Passes every gradient on, so it can neither kill one nor spoil one.
TRANSPARENT = RESHAPES | JOINS | SUMS | PAIRWISE | _names("sum neg")
# Finite in, finite out, forward and backward, short of an overflow.
KEEPS_FINITE = (
    (TRANSPARENT - {"overflowing_cast"})
    | SELECTIONS
    | ACTIVATIONS
    | PIECEWISE_CONSTANT
    | TEMPLATES
    | (PRODUCTS - {"div"})
    | (LAYERS - {"multi_head_attention_forward"})
    | _names("""
        dropout dropout1d dropout2d max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d
        adaptive_avg_pool2d interpolate max min maximum minimum amax amin topk sort cumsum
        zeros ones empty full rand randn arange eye normal uniform kaiming_uniform zero fill
    """)
)
# More of them, under the names of their graph nodes.
PLAIN_NODES = _names("""
    accumulate_grad alias as_strided slice index split_with_sizes reshape_alias copy_slices
    to_copy rsub convolution cudnn_batch_norm mkldnn_rnn_layer cudnn_rnn thnn_fused_lstm_cell
    thnn_fused_gru_cell max_pool2_d_with_indices avg_pool2_d adaptive_avg_pool2_d constant_pad_nd
    upsample_nearest2_d upsample_bilinear2_d fused_rms_norm backward_hook_function
""")
# Its result may not be finite, but where it is, so is its derivative.
FINITE_DERIVATIVE = KEEPS_FINITE | _names("""
    overflowing_cast mean square power exp softmax log_softmax logsumexp cross_entropy nll_loss
    scaled_dot_product_attention multi_head_attention_forward mse_loss
    binary_cross_entropy_with_logits
""")

# Turns finite numbers into NaN or inf when they are outside its domain.
SINGULAR = _names("""
    div reciprocal sqrt rsqrt pow exp expm1 log log1p log2 log10 logit acos asin atanh acosh std var
    mean softmax log_softmax logsumexp xlogy overflowing_cast
""")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
TAKE_BATCH_FIRST = _names("""
    RNN GRU LSTM MultiheadAttention Transformer TransformerEncoderLayer TransformerDecoderLayer
""")
INITIALISERS = _names("""
    normal uniform kaiming_uniform kaiming_normal xavier_uniform xavier_normal constant zero fill
""")
BLANKS = _names("empty empty_like empty_strided new_empty zeros zeros_like new_zeros")

# What they do when they are applied to a `.grad`.
CLAMPS = _names("clamp clamp_min clamp_max foreach_clamp_min foreach_clamp_max")
RESCALINGS = _names("mul div foreach_mul foreach_div")
ZEROINGS = _names("zero foreach_zero fill setitem masked_fill index_fill index_put")
UNSCALE = "amp_foreach_non_finite_check_and_unscale"

# For following a broadcast from where it is made to the loss.
BROADCASTERS = SUMS | SCALINGS | LOSSES - {"cdist", "cosine_similarity"}
KEEPS_SQUARE = ELEMENTWISE | REDUCTIONS | LOSSES | MAGNITUDES
CASTS = _names("overflowing_cast detach data clone to float double contiguous type_as")
ADDS_AXIS = _names("unsqueeze view reshape getitem t T transpose")
SHAPE_RELEVANT = KEEPS_SQUARE | CASTS | ADDS_AXIS | NORMALISERS | _names("max min amax logsumexp")

# For the numeric checks, which run a function again on copies.
NARROWING_CASTS = _names("float half bfloat16")
RAW_MEMORY = _names("data_ptr const_data_ptr untyped_storage storage dlpack cuda_array_interface")
COMBINES_ELEMENTS = _names("""
    add sub mul div pow maximum minimum lerp where masked_fill addcmul addcdiv and or
    eq ne lt le gt ge mse_loss l1_loss smooth_l1_loss huber_loss kl_div broadcast_tensors
""")
SELECTS_BY_VALUE = _names("nonzero argwhere masked_select unique bincount equal allclose")
MAKES_MASKS = _names("sign count_nonzero nonzero argwhere")
# Acts on the very tensor that it is given, and not on its values.
NEEDS_IDENTITY = _names("grad backward register_hook retain_grad requires_grad base")
# Reads one triangle of a matrix, and defines its gradient for symmetric changes only.
SYMMETRIC = _names("cholesky linalg_cholesky linalg_cholesky_ex linalg_eigh linalg_eigvalsh")
# Kernels whose draws from a given seed depend on the dtype, and the other kernels that draw.
TYPED_DRAWS = _names("""
    rand randn rand_like randn_like normal uniform bernoulli exponential cauchy log_normal
    geometric multinomial poisson random randint randint_like binomial
""")
OTHER_DRAWS = _names("randperm native_dropout rrelu_with_noise standard_gamma sample_dirichlet")
SAME_STREAM = {"rand_like": "rand", "uniform": "rand", "randn_like": "randn", "normal": "randn"}
# Its gradient is right on average over the noise, but not for the noise that one seed gives.
REJECTION_SAMPLERS = _names("standard_gamma sample_dirichlet")
# How many random numbers it uses up depends on its arguments.
UNEVEN_DRAWS = REJECTION_SAMPLERS | _names("rrelu_with_noise poisson binomial")
SATURATING = _names("sigmoid tanh exp cos cosh erf softmax")  # gives exactly 1 over a range
MAY_USE_TF32 = _names("convolution cudnn_rnn mm bmm addmm baddbmm addbmm")

# Names for what is not one PyTorch operation.
LEAF = "<leaf>"
DATA = "<data>"  # a constant whose making was not seen
PYTHON = "<python>"  # a Python number or array that came out of a tensor
UNSEEN = "<unseen>"  # a stretch of graph built out of sight, as by compiled code
FUNCTION = "<function>"  # a custom autograd.Function
GRADIENT = "<gradient>"
OVERWRITTEN = "<overwritten>"
INPUT_GRADIENT = "<input gradient>"  # a derivative with respect to data, not weights
LIST = "<list>"  # a constructor that was given several tensors
REBUILT = "<rebuilt>"  # Python numbers that a constructor made into a tensor again
NUMPY = "<numpy>"  # a write through an array
IN_BACKWARD = "<in backward>"  # a write by a custom backward
STEP = "<step>"  # a write by an optimizer
