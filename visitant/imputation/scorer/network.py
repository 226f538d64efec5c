"""The scorer's softmax: the model's log score, a linear correction, and one hidden layer.

Each fold's weights are trained without that fold, so its queries get out-of-sample probabilities.
The ridge penalty is set by marginal likelihood and the hidden layer is stopped early, so on a small
log both corrections shrink to nothing.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from visitant.numerics.newton import run_line_search
from visitant.numerics.rowwise import compute_log_sum_exp, compute_probabilities

FOLD_COUNT, HIDDEN_UNITS = 4, 32
MAX_NEWTON_STEPS, FOLD_NEWTON_STEPS, HESSIAN_QUERIES = 25, 2, 3000
# The ridge variance has a prior worth this many coefficients of this sd.
RIDGE_PRIOR_COUNT, RIDGE_PRIOR_SD = 4, 0.1
MAX_EPOCHS, EARLY_STOPPING_EPOCHS, STEPS_PER_EPOCH, MIN_BATCH = 30, 3, 40, 32
LEARNING_RATE, WEIGHT_DECAY, AVERAGING = 0.006, 0.1, 0.95
MAX_STANDARD_SCORE, MIN_GAIN_Z_SCORE = 8, 3
# The hidden layer trains on this many of a query's candidates, drawn by probability to this power.
HIDDEN_CANDIDATES, HIDDEN_SAMPLING_POWER = 16, 0.7


class Options(NamedTuple):
    """Queries × options: the candidates, then last an owner with no history."""

    pair: NDArray[np.float32]  # queries × candidates × features
    single: NDArray[np.float32]  # queries × features
    offset: NDArray[np.float32]  # queries × options: the model's log score plus the log weight

    def select_queries(self, index: Any) -> Options:
        """The queries at `index`."""
        return Options(self.pair[index], self.single[index], self.offset[index])


class Network(NamedTuple):
    """Trained weights. Features are the pair features, then the query features."""

    centre: NDArray[np.float32]
    scale: NDArray[np.float32]
    linear: NDArray[np.float32]  # folds × (features, then the no-history intercept)
    hidden: NDArray[np.float32]  # folds × (features, bias, no-history bias) × units
    output: NDArray[np.float32]  # folds × units

    def compute_logits(self, options: Options) -> NDArray[np.float32]:
        """Folds × queries × options."""
        options = _scale_inputs(options, self.centre, self.scale)
        return np.array([self._apply_fold(options, index) for index in range(len(self.linear))])

    def split_logits(self, options: Options) -> NDArray[np.float32]:
        """Queries × candidates × pair features: the mean correction to the offset, by feature.

        The hidden layer's output is split by integrated gradients from the average candidate.
        """
        options, width = _scale_inputs(options, self.centre, self.scale), options.pair.shape[2]
        slope = np.zeros_like(options.pair)
        for linear, hidden, output in zip(*self[2:], strict=True):
            start = (options.single @ hidden[width:-2] + hidden[-2])[:, None]
            change = options.pair @ hidden[:width]
            gain = np.maximum(start + change, 0) - np.maximum(start, 0)
            active_share = np.divide(gain, change, out=np.zeros_like(gain), where=change != 0)
            slope += linear[:width] + (active_share * output) @ hidden[:width].T
        return options.pair * slope / len(self.linear)

    def compute_fold_logits(self, options: Options, fold: NDArray[np.intp]) -> NDArray[np.float32]:
        """Queries × options, each under the weights of its `fold`."""
        options = _scale_inputs(options, self.centre, self.scale)
        logits = np.empty_like(options.offset)
        for index in range(FOLD_COUNT):
            logits[fold == index] = self._apply_fold(options.select_queries(fold == index), index)
        return logits

    def _apply_fold(self, options: Options, fold: int) -> NDArray[np.float32]:
        hidden_term = _apply_hidden(options, self.hidden[fold]) @ self.output[fold]
        return np.asarray(_apply_linear(options, self.linear[fold]) + hidden_term)


def train_network(rng: np.random.Generator, options: Options, label: NDArray[np.intp]) -> Network:
    """Fit to queries whose owner is option `label`. Query i belongs to fold i % FOLD_COUNT.

    `options.pair`, a fit's largest array, is standardised in place.
    """
    centre, scale = _measure_features(options)
    options = _scale_inputs(options, centre, scale, options.pair)
    linear, precision, hessian = _fit_linear(options, label, np.append(scale, 1))

    fold = np.arange(len(label)) % FOLD_COUNT
    fold_linear, offsets = np.tile(linear, (FOLD_COUNT, 1)), []
    inverse = np.linalg.inv(hessian * (1 - 1 / FOLD_COUNT) + np.diag(precision))
    for index, weights in enumerate(fold_linear):
        for _ in range(FOLD_NEWTON_STEPS):
            residual = _compute_residual(_apply_linear(options, weights), label)[0]
            residual[fold == index] = 0
            weights -= inverse @ (_project_residual(options, residual) + precision * weights)
        offsets.append(_apply_linear(options, weights))
    if options.pair.shape[1] > HIDDEN_CANDIDATES:
        options, label, offsets = _subsample_candidates(rng, options, label, fold, offsets)
    hidden, output = _fit_hidden(rng, options, label, fold, offsets)
    return Network(centre, scale, fold_linear, hidden, output)


def fit_linear_weights(options: Options, label: NDArray[np.intp]) -> NDArray[np.float32]:
    """The linear correction alone: a weight for each pair feature, in its own units."""
    centre, scale = _measure_features(options)
    weights = _fit_linear(_scale_inputs(options, centre, scale), label, np.append(scale, 1))[0]
    return (weights[:-1] / scale)[: options.pair.shape[2]]


def _measure_features(options: Options) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Each feature's mean and sd, with candidates weighted by the model's probabilities."""
    sample = options.select_queries(slice(HESSIAN_QUERIES))
    weights = compute_probabilities(sample.offset[:, :-1]).ravel()
    weights /= max(weights.sum(), 1)
    pair = sample.pair.reshape(len(weights), -1)
    centre = np.append(weights @ pair, sample.single.mean(axis=0))
    variance = np.append(weights @ (pair - centre[: pair.shape[1]]) ** 2, sample.single.var(axis=0))
    return centre, np.sqrt(variance + 0.25)


def _scale_inputs(
    options: Options, centre: NDArray[Any], scale: NDArray[Any], out: Any = None
) -> Options:
    width = options.pair.shape[2]
    pair = np.subtract(options.pair, centre[:width], out)
    pair /= scale[:width]
    single = (options.single - centre[width:]) / scale[width:]
    return Options(pair, single.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE), options.offset)


def _apply_linear(options: Options, weights: NDArray[Any]) -> NDArray[np.float32]:
    query_count, candidate_count, width = options.pair.shape
    logits = options.offset.copy()
    known = options.pair.reshape(-1, width) @ weights[:width]
    logits[:, :-1] += known.reshape(query_count, candidate_count)
    logits[:, -1] += options.single @ weights[width:-1] + weights[-1]
    return logits


def _apply_hidden(options: Options, weights: NDArray[Any]) -> NDArray[np.float32]:
    """Queries × options × units."""
    query_count, candidate_count, width = options.pair.shape
    units = np.empty((query_count, candidate_count + 1, weights.shape[1]), np.float32)
    products = options.pair.reshape(-1, width) @ weights[:width]
    units[:, :-1] = products.reshape(query_count, candidate_count, weights.shape[1])
    units[:, -1] = weights[-1]
    units += (options.single @ weights[width:-2] + weights[-2])[:, None]
    return np.maximum(units, 0, out=units)


def _compute_residual(logits: NDArray[Any], label: NDArray[np.intp]) -> tuple[NDArray[Any], float]:
    """The loss's gradient in the logits, and the loss."""
    chosen, normaliser = (np.arange(len(label)), label), compute_log_sum_exp(logits)
    residual = np.exp(logits - normaliser[:, None])
    residual[chosen] -= 1
    return residual, float((normaliser - logits[chosen]).sum(dtype=float))


def _project_residual(options: Options, residual: NDArray[Any]) -> NDArray[np.float32]:
    known = residual[:, :-1].ravel() @ options.pair.reshape(-1, options.pair.shape[2])
    return np.hstack([known, residual[:, -1] @ options.single, residual[:, -1].sum()])


def _compute_hessian(options: Options, weights: NDArray[Any]) -> NDArray[np.float64]:
    """The Hessian of the linear model's loss, scaled up from `HESSIAN_QUERIES` queries."""
    sample = options.select_queries(slice(HESSIAN_QUERIES))
    probability = compute_probabilities(_apply_linear(sample, weights))
    width, single = sample.pair.shape[2], np.pad(sample.single, ((0, 0), (0, 1)), constant_values=1)
    known_mean = (probability[:, None, :-1] @ sample.pair)[:, 0]
    mean = np.hstack([known_mean, probability[:, -1:] * single], dtype=float)
    weighted = (sample.pair * np.sqrt(probability[:, :-1, None])).reshape(-1, width)
    hessian = -mean.T @ mean
    hessian[:width, :width] += weighted.T @ weighted
    hessian[width:, width:] += mean[:, width:].T @ single
    return np.asarray(hessian * len(options.offset) / max(len(sample.offset), 1))


def _fit_linear(
    options: Options, label: NDArray[np.intp], scale: NDArray[Any]
) -> tuple[NDArray[np.float32], NDArray[np.float64], NDArray[np.float64]]:
    """Newton's method, with MacKay's update of the ridge: weights, prior precision and Hessian."""

    def try_step(weights: Any, precision: Any, objective: float, step: Any) -> Any:
        trial = (weights - step).astype(np.float32)
        residual, loss = _compute_residual(_apply_linear(options, trial), label)
        return (trial, residual, loss) if loss + precision @ trial**2 / 2 <= objective else None

    weights, variance = np.zeros(len(scale), np.float32), 0.3**2
    residual, loss = _compute_residual(options.offset, label)
    for _ in range(MAX_NEWTON_STEPS):
        precision = np.append(1 / (variance * scale[:-1].astype(float) ** 2), 1)
        hessian = _compute_hessian(options, weights)
        covariance = np.linalg.inv(hessian + np.diag(precision))
        gradient = _project_residual(options, residual) + precision * weights
        step, objective = covariance @ gradient, loss + precision @ weights**2 / 2
        search = partial(try_step, weights, precision, objective)
        weights, residual, loss = run_line_search(search, step, 20) or (weights, residual, loss)
        effective_count = (1 - precision * covariance.diagonal())[:-1].sum()
        squares = ((weights / scale)[:-1] ** 2).sum() + RIDGE_PRIOR_COUNT * RIDGE_PRIOR_SD**2
        variance = squares / (effective_count + RIDGE_PRIOR_COUNT)
        if gradient @ step < 0.2:
            break
    return weights, precision, hessian


def _subsample_candidates(
    rng: np.random.Generator,
    options: Options,
    label: NDArray[np.intp],
    fold: NDArray[np.intp],
    offsets: list[NDArray[np.float32]],
) -> tuple[Options, NDArray[np.intp], list[NDArray[np.float32]]]:
    """A systematic sample of each query's candidates that holds its owner, as in retrieval."""
    rows, width = np.arange(len(label))[:, None], options.pair.shape[1]
    logits = np.choose(fold[:, None], offsets)[:, :-1]
    mass = compute_probabilities(HIDDEN_SAMPLING_POWER * logits.astype(float))
    mass += 1e-6 * np.isfinite(logits) + 1e-12
    # The largest inclusion probabilities are capped at 1, and the rest share what remains.
    ascending = np.sort(mass, axis=1)
    remaining = ascending.cumsum(axis=1)[:, -HIDDEN_CANDIDATES:]
    scale = (np.arange(1, HIDDEN_CANDIDATES + 1) / remaining).max(axis=1, keepdims=True)
    inclusion = np.minimum(scale * mass, 1)
    cumulative, is_known = inclusion.cumsum(axis=1), (label % (width + 1) < width)[:, None]
    owner, start = label[:, None] % width, rng.random((len(label), 1))
    start = np.where(is_known, cumulative[rows, owner] - start * inclusion[rows, owner], start)
    points = start % 1 + np.arange(HIDDEN_CANDIDATES)
    chosen = (cumulative[:, None, :-1] < points[..., None]).sum(axis=2)

    columns = np.pad(chosen, ((0, 0), (0, 1)), constant_values=width)
    correction = np.pad(np.log(inclusion[rows, chosen]), ((0, 0), (0, 1))).astype(np.float32)
    offsets = [offset[rows, columns] - correction for offset in offsets]
    label = np.where(is_known[:, 0], (chosen == owner).argmax(axis=1), -1)
    return Options(options.pair[rows, chosen], options.single, offsets[0]), label, offsets


def _fit_hidden(
    rng: np.random.Generator,
    options: Options,
    label: NDArray[np.intp],
    fold: NDArray[np.intp],
    offsets: list[NDArray[np.float32]],
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """AdamW in each fold; keeps the averaged weights of the epoch with the least held-out loss."""
    input_count = options.pair.shape[2] + options.single.shape[1] + 2
    # The last row holds the output weights, which start at zero.
    weights = rng.standard_normal((FOLD_COUNT, input_count + 1, HIDDEN_UNITS), np.float32)
    weights /= np.float32(np.sqrt(input_count))
    weights[:, -1] = 0
    averaged, best = weights.copy(), weights.copy()
    momentum, second_moment = np.zeros((2, *weights.shape), np.float32)
    rows = [np.flatnonzero(fold != index) for index in range(FOLD_COUNT)]
    held_out = [
        (options._replace(offset=offset).select_queries(fold == index), label[fold == index])
        for index, offset in enumerate(offsets)
    ]

    def compute_held_out_losses() -> NDArray[np.float64]:
        losses = []
        for (subset, y), x in zip(held_out, averaged, strict=True):
            logits = subset.offset + _apply_hidden(subset, x[:-1]) @ x[-1]
            losses.append(compute_log_sum_exp(logits) - logits[np.arange(len(y)), y])
        return np.concatenate(losses, dtype=float)

    step_count = min(STEPS_PER_EPOCH, min(map(len, rows)) // MIN_BATCH)
    initial_losses = best_losses = compute_held_out_losses()
    best_epoch = -1
    for epoch in range(MAX_EPOCHS if step_count else 0):
        for index, offset in enumerate(offsets):
            batches = np.array_split(rng.permutation(rows[index]), step_count)
            for step, batch in enumerate(batches, epoch * step_count + 1):
                subset = options._replace(offset=offset).select_queries(batch)
                gradient = _compute_hidden_gradient(subset, label[batch], weights[index])
                momentum[index] += 0.1 * (gradient - momentum[index])
                second_moment[index] += 0.01 * (gradient**2 - second_moment[index])
                norm = np.sqrt(second_moment[index] / (1 - 0.99**step)) + 1e-6
                update = momentum[index] / (1 - 0.9**step) / norm + WEIGHT_DECAY * weights[index]
                weights[index] -= LEARNING_RATE * update
                averaged[index] += (1 - AVERAGING) * (weights[index] - averaged[index])
        if (losses := compute_held_out_losses()).sum() < best_losses.sum():
            best_losses, best_epoch, best = losses, epoch, averaged.copy()
        elif epoch - best_epoch >= EARLY_STOPPING_EPOCHS:
            break
    # The best of many epochs can win by chance, and on a small log would make owners arbitrary.
    gains = initial_losses - best_losses
    is_supported = gains.sum() > MIN_GAIN_Z_SCORE * np.linalg.norm(gains)
    return best[:, :-1], best[:, -1] * is_supported


def _compute_hidden_gradient(
    options: Options, label: NDArray[np.intp], weights: NDArray[np.float32]
) -> NDArray[np.float32]:
    units = _apply_hidden(options, weights[:-1])
    residual = _compute_residual(options.offset + units @ weights[-1], label)[0] / len(label)
    output = residual.ravel() @ units.reshape(-1, HIDDEN_UNITS)
    unit_gradient = (units > 0) * residual[..., None]
    query_gradient = unit_gradient.sum(axis=1)
    pair = np.tensordot(options.pair, unit_gradient[:, :-1], ((0, 1), (0, 1)))
    inputs = [
        pair,
        options.single.T @ query_gradient,
        query_gradient.sum(axis=0),
        unit_gradient[:, -1].sum(axis=0),
    ]
    return np.vstack([np.vstack(inputs) * weights[-1], output])
