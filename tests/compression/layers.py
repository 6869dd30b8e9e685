"""Common layers and tensor functions, each between a first layer and a head, so that every stage meets it."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.compression.specimens import Lambda

C = 8  # channels that each entry is given
VECTOR, SEQUENCE, SIGNAL, IMAGE, VOLUME = (C,), (6, C), (C, 12), (C, 6, 6), (C, 4, 4, 4)
WAVE = (C, 32)
LOWEST = torch.finfo(torch.float32).min
LAYERS = {}  # name: (the shape that it takes, a function that builds it)


def modules(shape, **builders):
    LAYERS.update({name: (shape, build) for name, build in builders.items()})


def functions(shape, **named):
    modules(shape, **{name: lambda f=f: Lambda(lambda _, x: f(x)) for name, f in named.items()})


def using(function, **builders):
    return lambda: Lambda(function, **{name: build() for name, build in builders.items()})


def build(name):
    """The model, and the shape of its input."""
    shape, layer = LAYERS[name][0], LAYERS[name][1]().eval()
    for norm in layer.modules():
        if getattr(norm, "running_var", None) is not None:
            norm.running_var.uniform_(0.5, 2), norm.running_mean.normal_(0, 0.2)
    if shape in (VECTOR, SEQUENCE):
        first, given = nn.Linear(4, C), (*shape[:-1], 4)
    else:
        first, given = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 2](4, C, 1), (4, *shape[1:])
    with torch.no_grad():
        width = layer(torch.randn(2, *shape))[0].numel()
    model = Lambda(lambda m, x: m.head(m.layer(m.first(x)).reshape(x.shape[0], -1)), first=first, layer=layer)
    model.head = nn.Linear(width, 5)
    return model.eval(), given


def assigned(change):
    def run(x):
        change(x)
        return x

    return run


def padding(x):
    """True at the end of each row, for a number of steps that depends on the row."""
    return torch.arange(x.shape[1]) > 2 + (x[:, :1, 0] > 100).long() + 1


def attention(mask):
    return lambda x: (mask(x @ x.mT, padding(x)[:, None])).softmax(-1) @ x


def stft(x, **options):
    return torch.stft(
        x[:, 0], 16, 8, window=torch.hann_window(options.get("win_length", 16)), return_complex=True, **options
    )


def rotated(x):
    turns = torch.polar(torch.ones(6, 4), torch.arange(24.0).view(6, 4))
    return torch.view_as_real(torch.view_as_complex(x.reshape(-1, 6, 4, 2)) * turns)


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(C, 2, 16, batch_first=True, **options), 1, nn.LayerNorm(C))


def heads(**options):
    return lambda: nn.MultiheadAttention(C, 2, batch_first=True, **options)


def causal():
    return nn.Transformer.generate_square_subsequent_mask(6)


def tokens(x):
    return (torch.arange(6) + (x[:, :1] > 100)).long()


def twice(m, x):
    return m.one(m.shared(x)).relu() + m.two(m.shared(x.tanh())).relu()


modules(VECTOR, **{
    name: getattr(nn, name) for name in (
        "ReLU", "ReLU6", "LeakyReLU", "RReLU", "PReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "Sigmoid",
        "LogSigmoid", "Hardsigmoid", "Hardswish", "Hardtanh", "Tanh", "Tanhshrink", "Softplus", "Softsign",
        "Softshrink", "Hardshrink", "GLU", "Dropout", "AlphaDropout", "Identity",
    )
})  # fmt: skip
modules(
    VECTOR,
    Threshold=lambda: nn.Threshold(0.1, 0.1),
    Softmax=lambda: nn.Softmax(1),
    Softmin=lambda: nn.Softmin(1),
    LogSoftmax=lambda: nn.LogSoftmax(1),
    BatchNorm1d=lambda: nn.BatchNorm1d(C),
    LayerNorm=lambda: nn.LayerNorm(C),
    RMSNorm=lambda: nn.RMSNorm(C),
    Unflatten=lambda: nn.Unflatten(1, (2, 4)),
    GELU_tanh=lambda: nn.GELU("tanh"),
    Bilinear=using(lambda m, x: m.f(x, x.tanh()), f=lambda: nn.Bilinear(C, C, 4)),
    GRUCell=lambda: nn.GRUCell(C, C),
    LSTMCell=using(lambda m, x: m.f(x)[0], f=lambda: nn.LSTMCell(C, C)),
    Embedding=using(lambda m, x: m.f(tokens(x)) * x[:, None], f=lambda: nn.Embedding(9, C, padding_idx=0)),
    Embedding_max_norm=using(lambda m, x: m.f(tokens(x)) * x[:, None], f=lambda: nn.Embedding(9, C, max_norm=1)),
    EmbeddingBag=using(lambda m, x: m.f(tokens(x)) * x, f=lambda: nn.EmbeddingBag(9, C)),
    EmbeddingBag_max=using(lambda m, x: m.f(tokens(x)) * x, f=lambda: nn.EmbeddingBag(9, C, mode="max", padding_idx=0)),
    weight_norm=lambda: parametrizations.weight_norm(nn.Linear(C, C)),
    spectral_norm=lambda: parametrizations.spectral_norm(nn.Linear(C, C)),
    orthogonal=lambda: parametrizations.orthogonal(nn.Linear(C, C)),
    low_rank_adapter=using(
        lambda m, x: F.linear(x, m.f.weight + m.up.weight @ m.down.weight, m.f.bias),
        f=lambda: nn.Linear(C, C),
        up=lambda: nn.Linear(2, C),
        down=lambda: nn.Linear(C, 2),
    ),
    shared_linear=using(
        twice, shared=lambda: nn.Linear(C, C), one=lambda: nn.BatchNorm1d(C), two=lambda: nn.BatchNorm1d(C)
    ),
    tied_autoencoder=using(lambda m, x: F.linear(m.f(x).relu(), m.f.weight.t()), f=lambda: nn.Linear(C, 12)),
    cosine_head=using(lambda m, x: F.linear(F.normalize(x), F.normalize(m.f.weight)), f=lambda: nn.Linear(C, 6)),
    stored_number=using(lambda m, x: x / m.f.item(), f=lambda: nn.Buffer(torch.tensor(2.0))),
    prototypes=using(lambda m, x: torch.cdist(x, m.f.weight), f=lambda: nn.Linear(C, 6)),
)
functions(
    VECTOR,
    exp_log=lambda x: x.exp().log1p() + x.expm1() + (x.abs() + 1).log2() + (x.square() + 1).log10() + x.exp2(),
    powers=lambda x: x**3 + (x.abs() + 1) ** 0.7 + 2**x + (x * x + 1).rsqrt() + (x.abs() + 1).reciprocal(),
    trigonometry=lambda x: x.sin() + x.cos() + x.atan() + x.sinh() + x.cosh() + x.asinh() + x.erf() + x.erfc(),
    atan2_hypot=lambda x: torch.atan2(x, x.abs() + 1) + torch.hypot(x, x.flip(1)),
    rounding=lambda x: x + 0.01 * (x.floor() + x.ceil() + x.round() + x.trunc() + x.sign() + x.frac() + x % 2 + x // 2),
    clamps=lambda x: x.clamp(-0.5, 0.5) + x.clamp_min(0) + x.clip(max=0.2) + x.clamp(x.tanh(), x.abs()),
    extremes=lambda x: torch.max(x, x.flip(1)) + torch.minimum(x, x.tanh()) + torch.fmax(x, -x),
    fused=lambda x: (
        torch.addcmul(x, x, x.tanh()) + torch.lerp(x, x.tanh(), 0.3) + torch.add(x, x.tanh(), alpha=2) + (1 - x)
    ),
    logic=lambda x: torch.where((x > 0) & ~(x > 9) | (x == 7), x, 0.1 * x) + x.isnan() + x.nan_to_num() * x.isfinite(),
    logit=lambda x: x.sigmoid().logit(1e-4) + torch.logaddexp(x, x.flip(1)) + torch.xlogy(x, x.abs() + 1),
    normalize=F.normalize,
    norm=lambda x: x / (x.norm(p=1, dim=1, keepdim=True) + x.norm(dim=1, keepdim=True)),
    standardize=lambda x: (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True),
    var_mean=lambda x: torch.stack([*torch.var_mean(x, 1), *torch.std_mean(x, 1), x.var(1)], 1),
    logsumexp=lambda x: x - x.logsumexp(1, keepdim=True),
    prod=lambda x: x + x.sigmoid().prod(1, keepdim=True),
    cumsum=lambda x: x.cumsum(1),
    cumprod=lambda x: x.sigmoid().cumprod(1),
    cummax=lambda x: x.cummax(1)[0],
    logcumsumexp=lambda x: x.logcumsumexp(1),
    diff=lambda x: x.diff(dim=1),
    sort=lambda x: x.sort(1, descending=True)[0],
    argsort=lambda x: x.gather(1, x.argsort(1)),
    median=lambda x: x - x.median(1, keepdim=True)[0],
    kthvalue=lambda x: x - x.kthvalue(3, 1, keepdim=True)[0],
    quantile=lambda x: x - x.quantile(0.3, 1, keepdim=True),
    any_all=lambda x: (
        x * (x < 9).all(1, keepdim=True) * (x < 9).any(1, keepdim=True) / (x < 9).count_nonzero(1)[:, None]
    ),
    one_hot=lambda x: (F.one_hot(x.argmax(1), C) * x).sum(1, keepdim=True) + x,
    routing=lambda x: x + torch.zeros_like(x).scatter(1, x.topk(2, 1)[1], 0.01),
    scatter_add=lambda x: x.new_zeros(x.shape[0], 4).scatter_add(1, (torch.arange(C) % 4).expand(x.shape[0], -1), x),
    index_add=lambda x: x.new_zeros(x.shape[0], 4).index_add(1, torch.arange(C) % 4, x),
    index_list=lambda x: x[:, [5, 1, 2]] + x.index_select(1, torch.tensor([7, 0, 3])),
    strided_slice=lambda x: x[:, ::2] * x[:, 1::2],
    last_channels=lambda x: x[:, -3:] + x[:, :3],
    roll_flip=lambda x: x.roll(2, 1) + x.flip(1),
    repeat=lambda x: x.repeat(1, 2) + x.repeat_interleave(2, 1) + x.tile(2),
    chunk=lambda x: math.prod(x.chunk(2, 1)),
    split=lambda x: torch.cat(x.split([3, 5], 1)[::-1], 1),
    tensor_split=lambda x: x.tensor_split(3, 1)[1],
    unbind=lambda x: torch.stack(x.unbind(1)[:3], 1),
    hstack=lambda x: torch.hstack([x, torch.column_stack([x[:, 0], x[:, 1]]), torch.concat([x, x], 1)]),
    outer=lambda x: (x[:, :, None] * x[:, None]).triu(1),
    diagonal=lambda x: (torch.diag_embed(x) + 1).diagonal(0, 1, 2),
    cross=lambda x: torch.linalg.cross(x[:, :3], x[:, 3:6]),
    matrix_vector=lambda x: x + (x @ torch.ones(C))[:, None],
    distances=lambda x: torch.stack([F.cosine_similarity(x, x.flip(1)), F.pairwise_distance(x, x.flip(1))], 1),
    casts=lambda x: (x.double().cos() + x.half().type_as(x)).float(),
    view_by_len=lambda x: x.view(len(x), 2, -1).sum(1),
    in_place=lambda x: x.add_(1).mul_(2).clamp_(0, 3).sub_(1).tanh_(),
    slice_assignment=assigned(lambda x: x.__setitem__((slice(None), slice(2)), x[:, :2].sigmoid())),
    column_assignment=assigned(lambda x: x.__setitem__((slice(None), 1), 0.5)),
    index_assignment=assigned(lambda x: x.__setitem__((slice(None), [1, 4]), x[:, :2] * 2)),
    mask_assignment=assigned(lambda x: x.__setitem__(x < 0, 0)),
    masked_update=assigned(lambda x: x.__setitem__(mask := x < 0, x[mask] * 0.1)),
    slice_in_place=assigned(lambda x: (x[:, 2:5].mul_(2), x[:, 0].zero_(), x[:, 6:].fill_(1), x[:, ::2].add_(1))),
    copy=lambda x: torch.empty_like(x).copy_(x.tanh()),
    index_fill=lambda x: x.index_fill(1, torch.tensor([2]), 0.5),
    index_copy=lambda x: x.index_copy(1, torch.tensor([2, 3]), x[:, :2]),
)
modules(
    SEQUENCE,
    **{
        name: using(
            lambda m, x: m.f(x)[0], f=lambda kind=kind, options=options: kind(C, C, batch_first=True, **options)
        )
        for name, kind, options in (
            ("RNN", nn.RNN, {}),
            ("GRU", nn.GRU, {}),
            ("LSTM", nn.LSTM, {}),
            ("LSTM_projected", nn.LSTM, {"proj_size": 4}),
        )
    },
    attention_weights=using(lambda m, x: m.f(x, x, x)[1], f=heads()),
    attention_padding=using(lambda m, x: m.f(x, x, x, key_padding_mask=padding(x))[0], f=heads()),
    attention_float_mask=using(lambda m, x: m.f(x, x, x, attn_mask=causal(), need_weights=False)[0], f=heads()),
    attention_across=using(lambda m, x: m.f(x[:, :2], x, x)[0], f=heads(add_bias_kv=True, add_zero_attn=True)),
    encoder_padding=using(lambda m, x: m.f(x, src_key_padding_mask=padding(x)), f=encoder),
    encoder_causal=using(lambda m, x: m.f(x, mask=causal()), f=lambda: encoder(activation="gelu")),
    encoder_both_masks=using(lambda m, x: m.f(x, causal() < 0, padding(x)), f=encoder),
    decoder=using(
        lambda m, x: m.f(x, x.tanh(), tgt_mask=causal(), memory_key_padding_mask=padding(x)),
        f=lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(C, 2, 16, batch_first=True), 1),
    ),
    positions=using(
        lambda m, x: torch.cat([m.f.weight[:1].expand(x.shape[0], -1, -1), x], 1) + m.f.weight,
        f=lambda: nn.Embedding(7, C),
    ),
)
functions(
    SEQUENCE,
    filled_with_minus_infinity=attention(lambda scores, hidden: scores.masked_fill(hidden, -torch.inf)),
    filled_with_lowest=attention(lambda scores, hidden: torch.where(hidden, LOWEST, scores)),
    minus_infinity_added=attention(lambda scores, hidden: scores + torch.where(hidden, -torch.inf, 0)),
    lowest_added=attention(lambda scores, hidden: scores + hidden.float() * LOWEST),
    masked_maximum=lambda x: (x + padding(x)[..., None] * -1e9).max(1)[0],
    fused_causal=lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    grouped_queries=lambda x: F.scaled_dot_product_attention(
        x.view(-1, 4, 3, 4), x.view(-1, 4, 3, 4)[:, :2], x.view(-1, 4, 3, 4)[:, 2:], enable_gqa=True
    ),
    einsum=lambda x: torch.einsum("bic,bjc->bij", x, x),
    baddbmm=lambda x: torch.baddbmm(x[..., :6], x, x.mT, alpha=0.5),
    last_step=lambda x: x[torch.arange(x.shape[0]), (~padding(x)).sum(1) - 1],
    rotary=rotated,
    row_mask_assignment=assigned(lambda x: x.__setitem__(padding(x), 0)),
    cdist=lambda x: torch.cdist(x, x.tanh() + 1),
    fourier_mixing=lambda x: torch.fft.fft2(x).real,
)
modules(
    SIGNAL,
    Conv1d_same=lambda: nn.Conv1d(C, C, 4, padding="same"),
    Conv1d_depthwise=lambda: nn.Conv1d(C, C, 3, groups=C, dilation=2),
    Conv1d_circular=lambda: nn.Conv1d(C, C, 3, padding=1, padding_mode="circular"),
    ConvTranspose1d=lambda: nn.ConvTranspose1d(C, 4, 3, 2),
    MaxPool1d=lambda: nn.MaxPool1d(3, 2, 1),
    AvgPool1d=lambda: nn.AvgPool1d(3, 2, 1),
    LPPool1d=lambda: nn.LPPool1d(2, 2),
    AdaptiveMaxPool1d=lambda: nn.AdaptiveMaxPool1d(1),
    AdaptiveMaxPool1d_uneven=lambda: nn.AdaptiveMaxPool1d(5),
    AdaptiveAvgPool1d=lambda: nn.AdaptiveAvgPool1d(5),
    InstanceNorm1d=lambda: nn.InstanceNorm1d(C, affine=True),
    ReflectionPad1d=lambda: nn.ReflectionPad1d(2),
    ReplicationPad1d=lambda: nn.ReplicationPad1d(2),
    ConstantPad1d=lambda: nn.ConstantPad1d((2, -1), 0.5),
    PReLU_channels=lambda: nn.PReLU(C),
    Upsample_linear=lambda: nn.Upsample(scale_factor=2, mode="linear"),
    Upsample_1d=lambda: nn.Upsample(scale_factor=2),
    shared_conv1d=using(twice, shared=lambda: nn.Conv1d(C, C, 3), one=lambda: nn.BatchNorm1d(C), two=nn.Identity),
)
functions(
    WAVE,
    frames=lambda x: x.unfold(2, 8, 4).mean(3),
    spectrogram=lambda x: (stft(x).abs().square() + 1).log(),
    mel=lambda x: (
        stft(x, win_length=12, center=False, normalized=True).abs().pow(2).mT @ torch.ones(9, 4).tril() + 1
    ).log10(),
    stft_parts=lambda x: (s := stft(x)).real ** 2 + s.imag + torch.view_as_real(s[:, :, :1]).sum(-1),
    phases=lambda x: torch.fft.irfft(x[:, 0].sigmoid() * torch.exp(1j * x[:, 1])),
    rfft=lambda x: torch.fft.rfft(x, 24, norm="ortho").abs(),
    fft=lambda x: torch.fft.fft(x[..., :10])[..., :5].abs(),
    filtered=lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.tanh()).conj(), 32),
    istft=lambda x: torch.istft(
        stft(x) * x[:, 1, :5].sigmoid()[:, None], 16, 8, window=torch.hann_window(16), length=32
    ),
)
modules(
    IMAGE,
    Conv2d_same=lambda: nn.Conv2d(C, C, 2, padding="same"),
    Conv2d_valid=lambda: nn.Conv2d(C, C, 3, padding="valid"),
    Conv2d_grouped=lambda: nn.Conv2d(C, C, 3, groups=2),
    Conv2d_multiplier=lambda: nn.Conv2d(C, 2 * C, 3, groups=C),
    Conv2d_reflect=lambda: nn.Conv2d(C, C, 3, padding=1, padding_mode="reflect"),
    ConvTranspose2d=lambda: nn.ConvTranspose2d(C, 4, 3, 2, 1, 1),
    ConvTranspose2d_grouped=lambda: nn.ConvTranspose2d(C, C, 2, 2, groups=C),
    MaxPool2d=lambda: nn.MaxPool2d(3, 2, ceil_mode=True),
    MaxPool2d_1x1=lambda: nn.MaxPool2d(1, 2),
    MaxPool2d_dilated=lambda: nn.MaxPool2d(2, 1, dilation=2),
    AvgPool2d=lambda: nn.AvgPool2d(3, 2, 1),
    AvgPool2d_ceil=lambda: nn.AvgPool2d(3, 2, ceil_mode=True, count_include_pad=False),
    LPPool2d=lambda: nn.LPPool2d(2, 2),
    AdaptiveMaxPool2d=lambda: nn.AdaptiveMaxPool2d(1),
    AdaptiveMaxPool2d_uneven=lambda: nn.AdaptiveMaxPool2d((4, 3)),
    AdaptiveAvgPool2d=lambda: nn.AdaptiveAvgPool2d(1),
    AdaptiveAvgPool2d_uneven=lambda: nn.AdaptiveAvgPool2d((4, None)),
    MaxUnpool2d=using(
        lambda m, x: m.up(*m.down(x)), down=lambda: nn.MaxPool2d(2, return_indices=True), up=lambda: nn.MaxUnpool2d(2)
    ),
    BatchNorm2d=lambda: nn.Sequential(nn.ReLU(), nn.BatchNorm2d(C, affine=False)),
    GroupNorm=lambda: nn.GroupNorm(2, C),
    InstanceNorm2d=lambda: nn.InstanceNorm2d(C),
    InstanceNorm2d_tracked=lambda: nn.InstanceNorm2d(C, track_running_stats=True),
    LayerNorm_image=lambda: nn.LayerNorm(IMAGE),
    LocalResponseNorm=lambda: nn.LocalResponseNorm(3, 1),
    Softmax2d=nn.Softmax2d,
    Dropout2d=nn.Dropout2d,
    PReLU_image=lambda: nn.PReLU(C),
    PReLU_one=nn.PReLU,
    PixelShuffle=lambda: nn.PixelShuffle(2),
    PixelUnshuffle=lambda: nn.PixelUnshuffle(2),
    ChannelShuffle=lambda: nn.ChannelShuffle(2),
    ZeroPad2d=lambda: nn.ZeroPad2d(1),
    ReplicationPad2d=lambda: nn.ReplicationPad2d(1),
    CircularPad2d=lambda: nn.CircularPad2d(1),
    Unfold=lambda: nn.Unfold(3, stride=2),
    Fold=lambda: nn.Sequential(nn.Unfold(2), nn.Fold(6, 2)),
    **{
        f"Upsample_{mode}": lambda mode=mode: nn.Upsample(size=9, mode=mode)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    },
    UpsamplingBilinear2d=lambda: nn.UpsamplingBilinear2d(scale_factor=2),
    shared_conv=using(
        twice, shared=lambda: nn.Conv2d(C, C, 3), one=lambda: nn.BatchNorm2d(C), two=lambda: nn.BatchNorm2d(C)
    ),
    conv_twice=using(lambda m, x: m.f(m.f(x).relu()), f=lambda: nn.Conv2d(C, C, 3)),
    blur=using(lambda m, x: F.conv2d(x, m.f.expand(C, 1, 3, 3), groups=C), f=lambda: nn.Buffer(torch.rand(1, 1, 3, 3))),
)
functions(
    IMAGE,
    max_channels=lambda x: x * x.max(1, keepdim=True)[0],
    min_channels=lambda x: x.min(1)[0],
    max_rows=lambda x: x.max(2)[0],
    max_columns=lambda x: x.max(-1, keepdim=True)[0],
    amax=lambda x: x.amax((2, 3)) + x.amin((1, 2))[:, :1],
    aminmax=lambda x: math.prod(x.aminmax(dim=1)),
    topk_channels=lambda x: x.topk(7, 1)[0],
    argmax_channels=lambda x: x.gather(1, x.argmax(1, keepdim=True)) + x.gather(1, x.min(1, keepdim=True)[1]),
    bare_squeeze=lambda x: x.mean((2, 3), keepdim=True).squeeze().softmax(1),
    squeeze_first=lambda x: x.mean((2, 3)).squeeze(0).cumsum(1),
    squeeze_last=lambda x: F.avg_pool2d(x, 6).squeeze(-1).squeeze(-1),
    view_by_width=lambda x: x.view(-1, C * 36),
    view_by_sizes=lambda x: x.view(x.size(0), x.size(1), -1).mean(-1),
    rows_into_batch=lambda x: x.transpose(1, 2).flatten(0, 1).softmax(1).unflatten(0, (-1, 6)),
    shuffle=lambda x: x.view(-1, 2, 4, 6, 6).transpose(1, 2).flatten(1, 2),
    maxout=lambda x: x.view(-1, 4, 2, 6, 6).max(2)[0],
    space_to_depth=lambda x: torch.cat([x[..., ::2, ::2], x[..., 1::2, 1::2]], 1),
    rot90=lambda x: x.rot90(1, (2, 3)).movedim(1, -1),
    pad_channels=lambda x: F.pad(x, (0, 0, 0, 0, 2, 2)),
    channels_last=lambda x: x.contiguous(memory_format=torch.channels_last).relu(),
    antialias=lambda x: F.interpolate(x, size=4, mode="bilinear", antialias=True),
    generalized_mean=lambda x: F.avg_pool2d(x.clamp(min=1e-6).pow(3), 6).pow(1 / 3),
    coordinates=lambda x: x + sum(torch.meshgrid(torch.linspace(0, 1, 6), torch.linspace(0, 1, 6), indexing="ij")),
    grid_sample=lambda x: F.grid_sample(
        x, F.affine_grid(torch.eye(2, 3) + x[:, :2, 0, :3] / 9, x.shape, False), align_corners=False
    ),
    patch_assignment=assigned(lambda x: x.__setitem__((..., slice(1, 3), slice(2)), x[..., :2, :2] * 2)),
    rfft2=lambda x: torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * x[..., :4], norm="ortho"),
)
modules(
    VOLUME,
    Conv3d=lambda: nn.Sequential(nn.Conv3d(C, C, 3, padding=1), nn.BatchNorm3d(C), nn.ReLU()),
    ConvTranspose3d=lambda: nn.ConvTranspose3d(C, 2, 2, 2),
    MaxPool3d=lambda: nn.MaxPool3d((1, 3, 3), 2, (0, 1, 1)),
    AvgPool3d=lambda: nn.AvgPool3d(2),
    AdaptiveMaxPool3d=lambda: nn.AdaptiveMaxPool3d((1, 2, 3)),
    AdaptiveAvgPool3d=lambda: nn.AdaptiveAvgPool3d((1, 2, 3)),
    InstanceNorm3d=lambda: nn.InstanceNorm3d(C),
    ReplicationPad3d=lambda: nn.ReplicationPad3d(1),
    Upsample_3d=lambda: nn.Upsample(scale_factor=2),
    Upsample_trilinear=lambda: nn.Upsample(scale_factor=2, mode="trilinear"),
)
