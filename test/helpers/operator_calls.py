"""The public calls of the conformance suite, as expressions over the operands of `conformance.OPERANDS`."""


def each(template, names):
    return [template.replace("#", name) for name in names.split()]


def lines(text):
    return [call.strip() for line in text.strip().splitlines() for call in line.split(" ; ")]


POINTWISE = [
    *each(
        "paddle.#(x)",
        "abs asinh atan ceil cos cosh erf exp expm1 floor frac i0 i0e i1 i1e isfinite isinf isnan neg round sgn sign "
        "sin sinh square stanh tan tanh trunc deg2rad rad2deg nan_to_num angle conj assign clone sinc signbit "
        "isneginf isposinf isreal zeros_like ones_like positive negative",
    ),
    *each(
        "paddle.#(p)",
        "acos asin atanh digamma erfinv lgamma gammaln log log10 log1p log2 logit reciprocal rsqrt sqrt",
    ),
    *each(
        "F.#(x)",
        "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6 selu sigmoid "
        "silu softplus softshrink softsign swish tanhshrink thresholded_relu",
    ),
    *each(
        "paddle.#(x, y)",
        "add subtract multiply maximum minimum fmax fmin atan2 heaviside hypot logaddexp copysign nextafter equal "
        "not_equal less_than less_equal greater_than greater_equal isclose allclose equal_all complex dist",
    ),
    *each("paddle.#(x, p)", "divide remainder floor_mod"),
    *each(
        "paddle.#(i, j)",
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd lcm equal_all",
    ),
    *each("paddle.#(m, n)", "logical_and logical_or logical_xor"),
    *each("x # y", "+ - * < <= > >= == !="),
    *each("x # row", "+ - *"),
    *each("col # x", "+ - *"),
    *each("x # 0.5", "+ - * / < %"),
    *each("2 # p", "+ - * / **"),
    *each("m # n", "& | ^"),
    *lines("""
x / p ; p ** x ; x ** 2 ; -x ; ~m ; i // (j + 1) ; i % (j + 1) ; i / 2 ; i + x.astype('int64') ; x * s ; x / (s + 3)
s + s ; paddle.acosh(p + 1) ; paddle.pow(p, 1.5) ; paddle.pow(p, y) ; paddle.floor_divide(i, j + 1)
paddle.polygamma(p, 1) ; paddle.logical_not(m) ; paddle.bitwise_not(i) ; paddle.clip(x, -0.3, 0.4)
paddle.lerp(x, y, p) ; paddle.lerp(x, y, 0.3) ; paddle.scale(x, 2.0) ; paddle.scale(x, 2.0, 1.0)
paddle.where(m, x, y) ; paddle.where(m, x, row) ; paddle.add_n([x, y, p]) ; paddle.masked_fill(x, m, 3.0)
paddle.masked_fill(t, t[0] > 0, -1.0) ; paddle.full_like(x, 3) ; paddle.empty_like(x).shape
paddle.cast(x, 'float64') ; paddle.cast(x * 9, 'int32') ; x.astype('bool') ; i.astype('float32') ; x.astype('float16')
paddle.increment(one.clone(), 5) ; paddle.ldexp(x, i) ; paddle.frexp(p) ; paddle.multigammaln(p + 2, 2) ; x * one
x + x ; paddle.polar(p, x).real() ; paddle.as_real(paddle.complex(x, y)) ; paddle.as_complex(t[..., :2]).imag()
x.cpu() ; x.detach() ; F.gelu(x, True) ; F.glu(t) ; F.prelu(image, channel) ; F.prelu(x, one) ; F.maxout(image, 2)
F.one_hot(i, 7) ; x.contiguous() ; paddle.incubate.nn.functional.swiglu(t)
paddle.incubate.nn.functional.swiglu(x, y) ; F.dropout(x, 0.3, training=False)
F.dropout(x, 0.3, training=False, mode='downscale_in_infer') ; F.rrelu(x, training=False) ; paddle.multiply(x=x, y=y)
paddle.tanh(input=x) ; x + np.arange(5, dtype='float32') ; paddle.gammaincc(p.detach(), p.detach() + 1)
paddle.isin(i, j[0])
"""),
]

_REDUCTIONS = "sum mean max min amax amin prod logsumexp std var nansum nanmean argmax argmin count_nonzero"
REDUCTIONS = [
    *each("paddle.#(x)", _REDUCTIONS + " median nanmedian norm cumsum"),
    *each(
        "paddle.#(x, 0)", _REDUCTIONS + " median cumsum cumprod logcumsumexp cummax cummin sort argsort mode"
    ),
    *each("paddle.#(t, -1, keepdim=True)", _REDUCTIONS),
    *each("paddle.#(t, [0, 2])", "sum mean max min amax amin prod logsumexp std var"),
    *each("paddle.#(x.round(), 0)", "amax amin max argmax argmin"),
    *each("paddle.#(m)", "all any sum"),
    *each("paddle.#(m, 1)", "all any"),
    *each("F.#(x)", "softmax log_softmax normalize"),
    *each("F.#(t, 0)", "softmax log_softmax"),
    *each("paddle.linalg.norm(x, #, 1)", "0 1 2 3 np.inf -np.inf"),
    *lines("""
paddle.amax(x - x.detach() + m.astype('float32'), 0) ; paddle.max(x - x.detach() + m.astype('float32'), 1) ; i.sum(0)
i.max() ; paddle.sum(x, dim=1) ; x.sum(0, 'float64') ; paddle.sum(x * 9, dtype='int64') ; paddle.linalg.norm(x, 'fro')
paddle.cumsum(t, -1) ; paddle.topk(x, 2) ; paddle.topk(x, 4, 0) ; paddle.topk(t, 1, 1, largest=False)
paddle.kthvalue(x, 2, 0) ; paddle.quantile(x, 0.3, 0) ; paddle.nanquantile(x, 0.3, 1) ; paddle.linalg.vector_norm(t)
paddle.linalg.matrix_norm(t) ; paddle.var(x, 1, unbiased=False)
F.softmax(x.masked_fill(col.detach() > col.detach().min(), -np.inf), 0) ; paddle.trapezoid(x)
paddle.cumulative_trapezoid(x) ; paddle.diff(x, axis=0) ; paddle.trace(x) ; paddle.renorm(x, 2, 0, 0.5)
paddle.argmax(x, 1, dtype='int32') ; paddle.numel(x) ; paddle.shape(x) ; paddle.rank(x) ; paddle.is_empty(x)
paddle.reduce_as(x, row.detach()) ; paddle.nn.clip.clip_by_norm(x.detach(), 1.0) ; paddle.histogram(x.detach(), 4)
paddle.bincount(ids.flatten()) ; paddle.unique(i) ; paddle.unique(i, return_counts=True)
paddle.unique(i, return_index=True, return_inverse=True) ; paddle.unique_consecutive(i) ; paddle.nonzero(m)
paddle.where(m) ; paddle.searchsorted(row.detach().sort(), x.detach())
paddle.bucketize(x.detach(), row.detach().sort()) ; x.numpy() ; x.tolist() ; x.sum().item() ; x.item(7) ; float(s)
bool(s > 0) ; np.array(x) ; len(x) ; list(x)
"""),
]

SHAPES = lines("""
x.reshape([5, 6]) ; x.reshape([-1]) ; x.reshape([2, 3, 5]) ; x.reshape([3, 10]) ; t.reshape([-1, 6])
t.reshape([0, 0, 3, 2]) ; t.reshape([4, 1, 5, 6]) ; t.reshape([4, -1]) ; t.reshape([2, 10, 6]) ; col.reshape([6])
s.reshape([1, 1]) ; one.reshape([]) ; x.reshape([paddle.shape(x)[1], -1]) ; x.view([3, 2, 5]) ; x.view_as(y.T)
x.detach().view('int32') ; paddle.unflatten(t, 2, [2, 3]) ; paddle.flatten(t) ; t.flatten(1) ; t.flatten(0, 1)
s.flatten() ; x.index_put((m,), s)
t[None].flatten(0, 1) ; paddle.squeeze(col) ; col.squeeze(1) ; x.squeeze(0) ; x.squeeze() ; paddle.unsqueeze(x, 1)
x.unsqueeze(-1) ; x.unsqueeze([0, 2]) ; x.unsqueeze([2, 0]) ; paddle.transpose(t, [2, 0, 1]) ; t.transpose([0, -1, 1])
paddle.t(x) ; x.T ; t.mT ; paddle.moveaxis(t, 0, 2) ; paddle.swapaxes(t, 0, 1) ; paddle.matrix_transpose(t)
t.permute(1, 0, 2) ; x.ravel() ; paddle.expand(col, [6, 4]) ; x.expand([3, 6, 5]) ; x.expand([2, -1, -1])
paddle.expand_as(row, x.detach()) ; paddle.broadcast_to(col, [2, 6, 3]) ; paddle.broadcast_tensors([col, x])
paddle.tile(x, [2, 1]) ; x.tile([2, 1, 3]) ; x.tile([2]) ; paddle.repeat_interleave(t, 2, 1) ; x.repeat_interleave(3)
paddle.repeat_interleave(x, rows % 2 + 1, 0) ; paddle.concat([x, y]) ; paddle.concat([x, col, y], -1)
paddle.stack([x, y]) ; paddle.stack([x, y, p], -1) ; paddle.stack([s, s * 2]) ; paddle.hstack([x, y])
paddle.vstack([x, y]) ; paddle.dstack([x, y]) ; paddle.column_stack([x, y]) ; paddle.row_stack([x, y])
paddle.split(x, 2) ; paddle.split(x, [1, -1, 2], 1) ; paddle.chunk(t, 3, -1) ; paddle.split(x, 3)[1]
paddle.tensor_split(x, 4) ; paddle.hsplit(x, [2]) ; paddle.vsplit(x, 2) ; paddle.dsplit(t, 2) ; paddle.unbind(t, 1)
paddle.unstack(t) ; paddle.flip(x, 0) ; paddle.flip(t, [1, 2]) ; paddle.roll(x, 2, 0) ; paddle.roll(x, 3)
paddle.rot90(x) ; paddle.tril(x) ; paddle.triu(t, 1) ; paddle.diag(row) ; paddle.diag(x) ; paddle.diagflat(row)
paddle.diag_embed(x) ; paddle.diagonal(t, 0, 1, 2) ; paddle.slice(t, [0, 2], [1, 0], [3, 4])
paddle.strided_slice(t, [1], [0], [5], [2]) ; paddle.crop(x, [2, 3], [1, 1]) ; paddle.meshgrid(row, channel)
F.pad(x, [1, 2, 0, 0]) ; F.pad(image, [1, 1, 2, 0]) ; F.pad(image, [1, 1, 1, 1], 'reflect')
F.zeropad2d(image, [1, 0, 0, 1]) ; paddle.atleast_1d(s) ; paddle.atleast_2d(row) ; paddle.atleast_3d(x)
paddle.as_strided(x.detach(), [3, 4], [5, 1]) ; x.detach().unfold(0, 2, 2) ; paddle.block_diag([x, y])
paddle.cartesian_prod([row, channel]) ; paddle.combinations(row) ; paddle.vander(row, 3) ; paddle.narrow(x, 0, 1, 3)
F.pixel_shuffle(image, 2) ; F.pixel_unshuffle(image[..., :4], 2) ; F.channel_shuffle(image, 2) ; F.unfold(image, 2)
F.temporal_shift(image, 5) ; F.fold(t.transpose([1, 0, 2]), [3, 4], 2) ; F.sequence_mask(rows, 7)
""")

INDEXING = lines("""
x[0] ; x[-1] ; x[:, 2] ; x[1:4] ; x[:, :-1] ; x[::2] ; x[::-1] ; x[2, 3] ; x[None] ; x[:, None] ; t[..., 1:]
t[1, ..., None, 2] ; x[:] ; x[:6, :9] ; x[3:3] ; x[rows] ; x[rows - 6] ; x[:, rows % 5] ; x[ids] ; t[..., ids]
x[[0, 3, 3]] ; x[np.array([1, 5])] ; x[rows, rows % 5] ; t[rows % 4, :, rows] ; t[1, :, rows]
t[:, ids % 5, rows[:4]] ; x[m] ; x[m[:, 0]] ; x[:, m[0]] ; t[:, m.T] ; x[rows[0]] ; x[rows[0] // 2 :] ; x[True]
x[rows, None] ; x[rows, 1:3] ; put(x, 0, 2.0) ; put(x, 1, row) ; put(x, np.s_[:, 1:2], col) ; put(x, np.s_[:], y)
put(x, np.s_[:], row) ; put(x, np.s_[1:5:2], y[:2]) ; put(x, [0], 2.0) ; put(x, m, 0.0) ; put(x, m[:, 0], 1.0)
put(x, order[:2], y[:2]) ; put(x, (order[:5], order[:5] % 5), row) ; put(t, np.s_[:, 2], x.T[:4])
put(x, 2, np.ones(5, 'float32')) ; put(t, np.s_[..., None, 0], 1.0) ; put(x, (2, 3), s) ; paddle.gather(x, rows)
paddle.gather(t, rows, 2) ; paddle.gather(x, rows[0]) ; paddle.index_select(x, rows)
paddle.index_select(t, rows % 5, 1) ; paddle.gather_nd(x, ids[:, :2] % 5) ; paddle.gather_nd(t, ids[:, :1] % 4)
paddle.index_sample(x, i % 5) ; paddle.take(x, ids) ; paddle.take_along_axis(x, i, 0)
paddle.take_along_axis(x, i[:, :1] % 5, 1) ; paddle.take_along_axis(x, i[:1] % 5, 1) ; paddle.masked_select(x, m)
paddle.put_along_axis(x, i[:, :1] % 5, col, 1) ; paddle.put_along_axis(x, i, y, 0, 'add')
paddle.put_along_axis(x, i[:1], 2.0, 0) ; paddle.scatter(x, order[:3], y[:3])
paddle.scatter(x, rows, y, overwrite=False) ; paddle.scatter_nd_add(x, rows[:, None], y)
paddle.scatter_nd(rows[:, None], y, [6, 5]) ; paddle.index_add(x, rows, 0, y) ; paddle.index_put(x, (order,), y)
paddle.index_fill(x, order[:2], 0, 3.0) ; paddle.masked_scatter(x, m, y) ; paddle.select_scatter(x, row, 0, 2)
paddle.slice_scatter(x, y[:2], [0], [1], [3], [1]) ; paddle.diagonal_scatter(x, row)
paddle.multiplex([x, y], (rows % 2)[:, None].astype('int32')) ; paddle.shard_index(rows[:, None], 6, 2, 0)
F.embedding(ids, x) ; F.embedding(ids, x, padding_idx=4) ; F.embedding(rows, x, padding_idx=-1)
paddle.geometric.segment_sum(x, rows.sort()) ; paddle.geometric.send_u_recv(x, rows, order)
""")

IN_PLACE = [
    *each(
        "changed(x, lambda v: v.#_())",
        "abs ceil cos exp floor neg sigmoid sin square tanh tril triu trunc zero t",
    ),
    *each("changed(p, lambda v: v.#_())", "log log2 reciprocal rsqrt sqrt erfinv"),
    *each("changed(x, lambda v: v.#_(y))", "add subtract multiply less_than equal"),
    *each("changed(x, F.#_)", "relu elu leaky_relu hardtanh softmax"),
    *lines("""
changed(x, lambda v: paddle.where_(m, v, y)) ; changed(x, lambda v: v.addmm_(y, square))
changed(x, lambda v: v.put_along_axis_(i[:1], y[:1], 0)) ; changed(x, lambda v: v.remainder_(p))
changed(x, lambda v: v.divide_(p)) ; changed(x, lambda v: v.add_(row)) ; changed(x, lambda v: v.scale_(2.0, 1.0))
changed(x, lambda v: v.scale_(2.0)) ; changed(x, lambda v: v.clip_(0, 0.5)) ; changed(x, lambda v: v.fill_(3.0))
changed(x, lambda v: v.pow_(2)) ; changed(x, lambda v: v.lerp_(y, 0.3)) ; changed(x, lambda v: v.masked_fill_(m, 1.0))
changed(x, lambda v: v.cumsum_(0)) ; changed(x, lambda v: v.cast_('float64'))
changed(x, lambda v: v.reshape_([5, 6])) ; changed(t, lambda v: v.flatten_(1)) ; changed(col, lambda v: v.squeeze_(1))
changed(x, lambda v: v.unsqueeze_(0)) ; changed(square, lambda v: v.transpose_([1, 0]))
changed(x, lambda v: v.index_add_(rows, 0, y)) ; changed(x, lambda v: v.scatter_(order, y))
changed(x.detach(), lambda v: v.fill_diagonal_(1.0)) ; changed(x.detach(), lambda v: v.copy_(y, False))
changed(x.detach(), lambda v: paddle.assign(y.detach(), v)) ; changed(x.detach(), lambda v: v.set_value(y))
changed(x.detach(), lambda v: v[0].add_(y[0].detach())) ; changed(x.detach(), lambda v: v[:, 1:3].zero_())
changed(x.detach(), lambda v: v.T[1].scale_(2.0)) ; changed(x.detach(), lambda v: v.reshape([3, 10])[1].fill_(7.0))
changed(x.detach(), lambda v: v[1:].detach().tanh_()) ; changed(i, lambda v: v.bitwise_and_(j))
changed(x.detach(), lambda v: paddle.tanh(y.detach(), out=v)) ; changed(x, lambda v: v.index_put_((order,), y))
changed(x.detach(), lambda v: v.apply_(lambda w: w * 2))
"""),
]

PRODUCTS = lines("""
x @ w ; paddle.matmul(x, y, transpose_y=True) ; paddle.matmul(x, y, True) ; t @ x ; x @ t ; x @ row ; row @ w
row @ row ; t @ rows.astype('float32') ; t @ t.mT ; t[:1] @ t.transpose([0, 2, 1])
paddle.bmm(t, t.transpose([0, 2, 1])) ; paddle.mm(x, w) ; paddle.mv(x, row) ; paddle.dot(row, row * 2)
paddle.dot(x, y) ; paddle.inner(x, y) ; paddle.outer(row, channel) ; paddle.kron(x, w)
paddle.addmm(channel, x, w, 0.5, 2.0) ; paddle.baddbmm(t, square.expand([4, 5, 5]), t) ; paddle.tensordot(t, x, 1)
paddle.cross(x[:, :3], y[:, :3], 1) ; paddle.linalg.multi_dot([x, square, w]) ; paddle.cdist(x, y)
paddle.vecdot(x, y) ; F.linear(x, w) ; F.linear(x, w, channel) ; F.linear(t, x, row)
F.bilinear(x, x.T[:, :, None].expand([5, 6, 1]).reshape([6, 5]), t[:, :, :5]) ; paddle.einsum('ij,jk->ik', x, w)
paddle.einsum('bij,jk->bik', t, x) ; paddle.einsum('ij,ij->', x, y) ; paddle.einsum('ij->j', x)
paddle.einsum('...j,jk', t, x) ; paddle.einsum('ii->i', square) ; paddle.einsum('ij,jk,bk->ib', x, square, y)
paddle.einsum('i,j->ij', row, channel) ; paddle.einsum('bij,ji->bji', t, x) ; F.conv2d(image, filters)
F.conv2d(image, filters, channel, 2, 1) ; F.conv2d(image, filters[:, :2], groups=2)
F.conv2d(image, filters[:, :1], groups=4) ; F.conv2d(image.transpose([0, 2, 3, 1]), filters, data_format='NHWC')
F.conv1d(image[..., 0], filters[..., 0]) ; F.conv3d(image[..., None], filters[..., None])
F.conv2d_transpose(image, filters, stride=2) ; F.conv1d_transpose(image[..., 0], filters[..., 0])
F.conv3d_transpose(image[..., None], filters[..., None])
F.scaled_dot_product_attention(image, image * 2, image.tanh())
F.scaled_dot_product_attention(image, image, image, is_causal=True)
F.scaled_dot_product_attention(image, image[:, :, :3], image[:, :, 3:], enable_gqa=True) ; paddle.linalg.det(square)
paddle.linalg.slogdet(square) ; paddle.linalg.inv(square) ; paddle.linalg.solve(square, w)
paddle.linalg.cholesky(square @ square.T) ; paddle.linalg.qr(x) ; paddle.linalg.svd(x)[1]
paddle.linalg.eigvalsh(square @ square.T) ; paddle.linalg.pinv(x) ; paddle.linalg.matrix_power(square, 2)
paddle.linalg.matrix_rank(x) ; paddle.linalg.triangular_solve(square, w) ; paddle.linalg.lu(square.detach())
paddle.linalg.cov(x) ; paddle.linalg.corrcoef(x) ; paddle.linalg.cond(square)
paddle.linalg.cholesky_solve(w, square.tril()) ; paddle.fft.fft(x) ; paddle.fft.rfft(x, axis=0)
paddle.fft.irfft(paddle.fft.rfft(t)) ; paddle.fft.fft2(t).abs() ; paddle.fft.ifft(paddle.fft.fft(x)).real()
paddle.fft.fftshift(x) ; paddle.signal.frame(x, 2, 1)
""")

LAYERS = [
    *each(
        "F.#(x, y)", "mse_loss l1_loss smooth_l1_loss square_error_cost cosine_similarity pairwise_distance"
    ),
    *each("F.#(image, 2)", "max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d"),
    *each("F.#(t, 2)", "max_pool1d avg_pool1d adaptive_avg_pool1d adaptive_max_pool1d"),
    *each("F.#(image[..., None], 1)", "max_pool3d avg_pool3d adaptive_avg_pool3d"),
    *each("F.interpolate(image, [4, 7], mode='#')", "nearest bilinear bicubic"),
    *each("F.cross_entropy(x, classes, reduction='#')", "mean sum none"),
    *each("F.nll_loss(x, classes, row.detach().abs(), reduction='#')", "mean sum none"),
    *lines("""
F.cross_entropy(x, classes, ignore_index=2) ; F.cross_entropy(x, classes, weight=row.detach().abs())
F.cross_entropy(x, classes, label_smoothing=0.1) ; F.cross_entropy(x, F.softmax(y.detach()), soft_label=True)
F.cross_entropy(t, ids.T[:, :1].expand([4, 6]) % 5, axis=1) ; F.cross_entropy(p, classes, use_softmax=False)
F.softmax_with_cross_entropy(x, classes[:, None]) ; F.nll_loss(x, classes, ignore_index=1)
F.binary_cross_entropy(p, m.astype('float32')) ; F.binary_cross_entropy_with_logits(x, p.detach())
F.kl_div(x, p.detach()) ; F.kl_div(x, p.detach(), 'batchmean') ; F.margin_ranking_loss(x, y, p.detach())
F.hinge_embedding_loss(x, m.astype('float32') * 2 - 1) ; F.soft_margin_loss(x, m.astype('float32') * 2 - 1)
F.triplet_margin_loss(x, y, p) ; F.log_loss(p[:, :1], col.detach()) ; F.sigmoid_focal_loss(x, m.astype('float32'))
F.poisson_nll_loss(x, p) ; F.gaussian_nll_loss(x, y, p) ; F.multi_label_soft_margin_loss(x, m.astype('float32'))
F.multi_margin_loss(x, classes) ; F.cosine_embedding_loss(x, y, classes % 2 * 2 - 1)
F.dice_loss(p, classes[:, None]) ; F.label_smooth(p) ; paddle.metric.accuracy(x, classes[:, None])
F.layer_norm(x, [5], row, row * 2) ; F.layer_norm(t, [5, 6]) ; F.rms_norm(x, [5], row)
F.group_norm(image, 2, weight=channel, bias=channel * 2) ; F.local_response_norm(image, 3)
F.instance_norm(image, weight=channel, bias=channel * 2) ; batch_norm(image, channel, True)
batch_norm(image, channel, False) ; batch_norm(x, row, True)
batch_norm(image.transpose([0, 2, 3, 1]), channel, True, data_format='NHWC')
F.max_pool2d(image, 3, 2, 1, return_mask=True) ; F.adaptive_avg_pool2d(image, 1)
F.avg_pool2d(image.transpose([0, 2, 3, 1]), 2, data_format='NHWC') ; F.lp_pool2d(image, 2, 2)
F.upsample(image, scale_factor=2) ; F.grid_sample(image, image[..., :2].tanh())
F.affine_grid(t[:, :2, :3], [4, 1, 3, 3]) ; F.max_unpool2d(*F.max_pool2d(image[..., :4], 2, return_mask=True), 2)
"""),
]

# Each operator whose rule in Paddle a program relies on, where that rule applies.
EVEN = [
    *each("paddle.#(a)", "assign cos exp ones_like sin square tanh triu sum mean"),
    *each("F.#(a)", "gelu relu sigmoid silu softmax"),
    *each("paddle.#(a * a + 1)", "rsqrt sqrt"),
    *each("a # b", "+ - * < > == !="),
    *each("cube # long", "+ - *"),
    *each("cube # a[:, None]", "+ *"),
    *each("paddle.#(cube, 1)", "sum mean unsqueeze"),
    *each("paddle.#(cube, [0, -1], keepdim=True)", "sum mean"),
    *lines("""
a / (b * b + 1) ; cube / (long * long + 1) ; a ** 2 ; a * 3 + 1 ; a.astype('float64') ; paddle.add_n([a, b])
paddle.concat([a, b]) ; paddle.concat([a, b], -1) ; paddle.stack([a, b]) ; paddle.stack([a, b], -1)
F.softmax(cube, 1) ; paddle.split(a, 2, 1) ; paddle.split(cube, [1, 3]) ; cube[:, 1:3] ; cube[1] ; cube[..., 4:]
cube[:, :1].squeeze(1) ; cube.reshape([16, 8]) ; cube.reshape([4, 32]) ; cube.reshape([0, 0, 4, 2])
cube.reshape([-1]) ; a.reshape([4, 1, 8]) ; cube.transpose([2, 0, 1]) ; a @ b.T ; paddle.matmul(a, b, True)
paddle.matmul(cube, a, transpose_y=True) ; paddle.matmul(cube, cube, transpose_y=True) ; paddle.where(a > 0, a, b)
F.layer_norm(cube, [8], long, long * 2) ; F.embedding(picks, a) ; F.embedding(picks, a, padding_idx=3)
F.cross_entropy(a, picks) ; F.linear(cube, a.T, b[:, 0]) ; F.cross_entropy(a, F.softmax(b.detach()), soft_label=True)
paddle.incubate.nn.functional.swiglu(a, b) ; paddle.incubate.nn.functional.swiglu(cube)
"""),
]

CALLS = [*POINTWISE, *REDUCTIONS, *SHAPES, *INDEXING, *IN_PLACE, *PRODUCTS, *LAYERS, *EVEN]
# Dense Paddle is itself wrong in these before the release that is given, so there is nothing to compare with.
WRONG_WHEN_DENSE = {
    "paddle.trapezoid(x)": (3, 2),
    "paddle.cumulative_trapezoid(x)": (3, 2),
    "paddle.as_complex(t[..., :2]).imag()": (3,),
    "put(x, m[:, 0], 1.0)": (3,),
    "F.grid_sample(image, image[..., :2].tanh())": (3,),  # it turns its operands' gradients on
}
