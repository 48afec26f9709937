"""The LM head and its cross-entropy, in chunks of tokens, so that the full logits never exist.

The plain formula is `F.cross_entropy(hidden @ weight.T, targets, reduction="sum")`.
Label smoothing (Szegedy et al., 2016) changes only the gradient, so that the loss of training can
still be compared with that of validation.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lmkiln.ops.accumulation import held_gradient
from lmkiln.ops.embeddings import SparseRows, Tie, TrainedRows
from lmkiln.ops.linear import Linear, column_sums, product
from lmkiln.ops.machine import native
from lmkiln.ops.machine.compilation import Compilable
from lmkiln.ops.machine.hardware import matmul_dtype
from lmkiln.ops.softmax import Sample, Sampler, exact_losses, logit_blocks, sampled_losses

IGNORED = -100  # A target that is left out of the loss.

_WIDEST_CHUNK = 2**16  # Scoring goes over a larger vocabulary in blocks of it.
_CACHED_LOGITS = 2**18  # So many stay in the cores' own caches from one pass to the next.
_FEWEST_ROWS = 512  # With fewer, adding up the weight gradients costs as much as the matmuls.


def chunk_rows(vocab_size: int, device_type: str) -> int:
    logits = 2**21 if device_type == "cpu" else 2**28  # A CPU's fit its cache.
    return max(_FEWEST_ROWS, logits // vocab_size)


class OutputLayer(Linear):
    def __init__(
        self, width: int, vocab_size: int, dtype: torch.dtype | None = None, bias: bool = False
    ) -> None:
        """One with a `bias` cannot be trained sparsely."""
        super().__init__(width, vocab_size, bias=bias, dtype=dtype)
        self.softmax = _SoftmaxLoss()
        self.tie: Tie | None = None
        # Where it is trained sparsely. `sample` is that of the step.
        self.sparse_rows: SparseRows | None = None
        self.sampler: Sampler | None = None
        self.sample: Sample | None = None
        self.trained_rows: TrainedRows | None = None  # Where the rest is frozen.

    def _trained(self) -> Tensor:
        """What gets the gradient: the weight, or the rows of it that are trained."""
        return self.trained_rows.write_into(self.weight) if self.trained_rows else self.weight

    def forward(self, hidden: Tensor) -> Tensor:
        self._trained()
        if torch.is_grad_enabled():
            return super().forward(hidden)
        blocks = [logits for _, logits in logit_blocks(hidden.flatten(0, -2), self.weight)]
        logits = torch.cat(blocks, -1) if blocks[1:] else blocks[0]
        return (logits if self.bias is None else logits + self.bias).view(*hidden.shape[:-1], -1)

    def _scores_in_blocks(self) -> bool:
        """Of the vocabulary, with logits in fp32. A narrow matrix is then never widened whole."""
        is_narrow = self.weight.dtype != torch.float32
        is_suited = (is_narrow or self.out_features > _WIDEST_CHUNK) and self.bias is None
        return is_suited and not torch.is_grad_enabled()

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The summed loss of [..., W] states against [...] targets."""
        hidden = hidden.flatten(0, -2)
        targets = targets.flatten()
        trained = self._trained()
        if self.sparse_rows and self.sample and torch.is_grad_enabled():
            return -self.log_probs(hidden, targets).sum()
        if self._scores_in_blocks():
            return -self.log_probs(hidden, targets).sum()
        rows = chunk_rows(self.out_features, hidden.device.type)
        if matmul_dtype(hidden) == torch.float16:  # A chunk's summed gradient must stay in range.
            rows = min(rows, 2048)
        chunks = -(-len(targets) // rows)
        return _ChunkedLoss.apply(
            hidden, trained, self.bias, targets, chunks, self, torch.is_grad_enabled()
        )

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """[N]: the log-probability of each of [N] targets, or 0 for one that is ignored.

        In sparse training it is the sampled softmax's estimate.
        """
        if self.sparse_rows and self.sample and torch.is_grad_enabled():
            losses = sampled_losses(hidden, targets.clamp(min=0), self.sparse_rows, self.sample)
            return -losses * (targets != IGNORED)
        trained = self._trained()
        if self._scores_in_blocks():
            return -exact_losses(hidden, targets.clamp(min=0), self.weight) * (targets != IGNORED)
        rows = chunk_rows(self.out_features, hidden.device.type)
        return _ChunkedLogProbs.apply(hidden, trained, self.bias, targets, rows, self)

    def trained_columns(self, logits: Tensor) -> Tensor:
        return logits[:, self.trained_rows.ids] if self.trained_rows else logits


class _ChunkedLogProbs(torch.autograd.Function):
    """Each token's gradient has its own weight, so the backward pass computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rows: int,
        layer: OutputLayer,
    ) -> Tensor:
        ctx.save_for_backward(hidden, trained, bias, targets)
        ctx.layer = layer
        ctx.weight = layer.weight  # The layer may have another by the backward pass.
        ctx.rows = rows
        ctx.dtype = matmul_dtype(hidden)
        matrix = _matrix(layer.weight, hidden, ctx.dtype)
        found = [
            log_p.gather(1, wanted.clamp(min=0)[:, None])[:, 0]
            for (_, log_p), wanted in zip(
                _log_softmax_chunks(hidden, matrix, bias, rows, ctx.dtype),
                targets.split(rows),
                strict=True,
            )
        ]
        return torch.cat(found) * (targets != IGNORED)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, trained, bias, targets = ctx.saved_tensors
        rows, dtype = ctx.rows, ctx.dtype
        scales = (gradients[0] * (targets != IGNORED))[:, None].split(rows)
        wanted = targets.clamp(min=0)[:, None].split(rows)
        hidden_grad = hidden.new_empty(hidden.shape)
        weight_grad, bias_grad = _empty_gradients(ctx, trained, bias)
        matrix = _matrix(ctx.weight, hidden, dtype)
        chunk_grads = hidden_grad.split(rows)
        for n, (chunk, log_p) in enumerate(_log_softmax_chunks(hidden, matrix, bias, rows, dtype)):
            logits_grad = log_p.exp_().mul_(-scales[n]).scatter_add_(1, wanted[n], scales[n])
            logits_grad = logits_grad.to(dtype)
            product(logits_grad, matrix, dtype, chunk_grads[n])
            if weight_grad is not None:
                columns = ctx.layer.trained_columns(logits_grad)
                product(columns.T, chunk, dtype, weight_grad, adds=n > 0)
            if bias_grad is not None:
                bias_grad += column_sums(logits_grad)
        return hidden_grad, weight_grad, bias_grad, None, None, None


def _matrix(weight: Tensor, hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight for `product`. It is narrowed once for all chunks, unless that does it."""
    converts_itself = native.takes(hidden, weight) and native.multiplies(dtype)
    is_wider = weight.element_size() > dtype.itemsize
    return weight.to(dtype) if is_wider and not converts_itself else weight


def _empty_gradients(
    ctx: Any, trained: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """None for what is frozen."""
    _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
    weight_grad = trained.new_empty(trained.shape) if needs_weight else None
    return weight_grad, torch.zeros_like(bias) if needs_bias and bias is not None else None


def _log_softmax_chunks(
    hidden: Tensor, matrix: Tensor, bias: Tensor | None, rows: int, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each chunk of rows: those rows, and their [rows, V] log-probabilities in fp32."""
    for chunk in hidden.to(dtype).split(rows):
        logits = product(chunk, matrix.T, dtype, chunk.new_empty(len(chunk), len(matrix)), bias)
        yield chunk, logits.log_softmax(-1, dtype=torch.float32)


class _SoftmaxLoss(Compilable):
    label_smoothing = 0.0

    def forward(self, logits: Tensor, targets: Tensor, gradient: bool) -> tuple[Tensor, Tensor]:
        """The summed loss of [N, V] logits; and with `gradient`, theirs, which may replace them."""
        smoothing = self.label_smoothing
        if native.takes(logits):
            losses = logits.new_empty(len(logits), dtype=torch.float32)
            targets = targets.contiguous()
            native.call("softmax_loss", logits, losses, targets, *logits.shape, gradient, smoothing)
            return losses.sum(), logits
        wanted = targets.clamp(min=0)[:, None]
        real = (targets != IGNORED)[:, None]
        spread = smoothing / logits.size(1)
        if torch.compiler.is_compiling():  # Fuses into one pass over each row.
            log_total = logits.float().logsumexp(-1, keepdim=True)
            losses = log_total - logits.gather(1, wanted)
            if gradient:
                is_target = torch.arange(logits.size(1), device=logits.device) == wanted
                labels = is_target.float() * (1 - smoothing) + spread
                # Not in place: PyTorch 2.11 would read the targets' logits after the write.
                logits = (((logits - log_total).exp() - labels) * real).to(logits.dtype)
        else:
            parts = []
            rows = max(8, _CACHED_LOGITS // logits.size(1)) if logits.is_cpu else len(logits)
            for block, block_targets, is_real in zip(
                *(x.split(rows) for x in (logits, wanted, real)), strict=True
            ):
                log_p = block.log_softmax(-1, dtype=torch.float32)
                parts.append(log_p.gather(1, block_targets))
                if gradient:
                    target_grad = parts[-1].expm1() + smoothing
                    logits_grad = log_p.exp_().scatter_(1, block_targets, target_grad)
                    if smoothing:
                        logits_grad -= spread
                    block.copy_(logits_grad.mul_(is_real))
            losses = -torch.cat(parts)
        return (losses * real).sum(), logits


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunks: int,
        layer: OutputLayer,
        gradient: bool,
    ) -> Tensor:
        dtype = matmul_dtype(hidden)
        total = hidden.new_zeros((), dtype=torch.float32)
        matrix = _matrix(layer.weight, hidden, dtype)  # [V, W]
        hidden_grad = hidden.new_empty(hidden.shape)
        weight_grad, bias_grad = _empty_gradients(ctx, trained, bias)
        parts = (x.chunk(chunks) for x in (hidden.to(dtype), targets, hidden_grad))
        for number, (rows, wanted, rows_grad) in enumerate(zip(*parts, strict=True)):
            logits = product(rows, matrix.T, dtype, rows.new_empty(len(rows), len(matrix)), bias)
            loss, logits = layer.softmax(logits, wanted, gradient)
            total += loss
            if gradient:
                product(logits, matrix, dtype, rows_grad)
            if gradient and weight_grad is not None:
                product(layer.trained_columns(logits).T, rows, dtype, weight_grad, adds=number > 0)
            if gradient and bias_grad is not None:
                bias_grad += column_sums(logits)
        ctx.gradients = (hidden_grad, weight_grad, bias_grad) if gradient else None
        ctx.trained = trained
        ctx.tie = layer.tie if trained is layer.weight and weight_grad is not None else None
        return total

    @staticmethod
    def backward(ctx: Any, *scales: Tensor) -> tuple[Tensor | None, ...]:
        # With no other reference to them, autograd adopts these tensors instead of copying them.
        gradients = ctx.gradients
        ctx.gradients = None
        if gradients[1] is not None and (held := held_gradient(ctx.trained)) is not None:
            held.addcmul_(gradients[1], scales[0])
            gradients = gradients[0], None, gradients[2]
        elif ctx.tie:
            ctx.tie.offer(gradients[1])
        return *(x if x is None else x.mul_(scales[0]) for x in gradients), None, None, None, None
