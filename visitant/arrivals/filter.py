"""A customer's marginal likelihood in one forward pass, and its gradient in one backward pass.

The latent vector holds the deviations of the log rate, its drifts and the log lifts. Each step
matches the rate that they imply to a gamma distribution, updates that exactly, and passes the
change to the vector by regression (West, Harrison and Migon 1985). Without drift or lifts this is
the gamma-Poisson model of Pareto/NBD. Entry and dropout are mixtures around it.
"""

from math import exp, log, log1p
from typing import Any, NamedTuple

import numpy as np

from visitant.arrivals.steps import SCORE, UPDATE, Steps
from visitant.numerics.arrays import Floats
from visitant.numerics.jit import jit_loop
from visitant.numerics.time_axis import SECONDS_PER_DAY, SECONDS_PER_WEEK

# The time constants of the Ornstein-Uhlenbeck drifts, each 8 times the next.
DRIFT_DAYS = (256.0, 32.0, 4.0)
# The latent vector: the log rate, the drifts, then the log lifts.
RATE, DRIFTS, LIFTS, FIRST_LIFT = 0, slice(1, 4), slice(4, None), 4
# The elements of `FilterInputs.lifecycle`.
# The last two are an entrant's mean deviation in the log rate, and in the drift that lasts weeks.
LOGIT_INCUMBENT, LOGIT_ONE_TIME, LOG_DROPOUT_SHAPE, LOG_DROPOUT_WEEKS = range(4)
ENTRANT_SHIFT, NOVELTY, NOVELTY_DRIFT = 4, 5, 2
MAX_LOG_RATE = 30.0


class FilterInputs(NamedTuple):
    """The population's parameters in the filter's form; also the gradient in each of them."""

    mean: Floats  # customers × the latent vector
    covariance: Floats  # of the latent vector, without the drifts
    drift_variance: Floats
    slice_weeks: Floats  # each slice's length in weeks, times its day's calendar factor
    log_entry: Floats  # by day: the entry hazard, relative to the mean rate
    lifecycle: Floats
    state_effect: Floats
    stratum_effect: Floats


class FilterOutputs(NamedTuple):
    """Each customer's log likelihood, and their final posterior given that they are active.

    A run for the gradient leaves that posterior's moments empty.
    """

    log_likelihood: Floats  # without the calendar factors at the visits
    probability_active: Floats
    probability_dormant: Floats  # that they have yet to enter
    mean: Floats  # customers × the latent vector
    lift_variance: Floats
    rate_covariance: Floats  # of the log rate and the drifts


def run_filter(
    steps: Steps, slice_unit: int, inputs: FilterInputs, *, gradient: bool
) -> tuple[FilterOutputs, FilterInputs]:
    """Filter every customer."""
    count, size = inputs.mean.shape
    moment_count = 0 if gradient else count
    shapes = (size,), (size - FIRST_LIFT,), (FIRST_LIFT, FIRST_LIFT)
    outputs = FilterOutputs(*np.zeros((3, count)), *(np.zeros((moment_count, *x)) for x in shapes))
    slopes = FilterInputs(*map(np.zeros_like, inputs))
    # The exposure up to each slice's start, and a row past the end for a piece that ends there.
    cumulative = np.append(np.append(0, inputs.slice_weeks.cumsum()), 0)
    cumulative_slope, capacity = np.zeros_like(cumulative), np.diff(steps.first).max(initial=0)
    filter_customers(
        steps,
        1 / slice_unit,
        inputs,
        (cumulative, cumulative_slope),
        outputs,
        slopes,
        np.zeros((capacity, _GAIN + size)),
        np.zeros((capacity + 1, 3)),
        np.zeros((size + 4, size)),
        gradient,
    )
    slopes.slice_weeks[:] = cumulative_slope[-2:0:-1].cumsum()[::-1]
    return outputs, slopes


# The columns of the tape, on which the forward pass records each step for the backward pass.
_DECAY, _TOTAL_DECAY, _VARIANCE, _DAMPED_RATE, _EXPOSURE = range(5)
_ENTRY_RATE, _ENTRY_DAY, _PERIOD, _CHANGE, _GAIN = range(5, 10)
# The columns of the periods since the last visit; the first row is that visit.
_END, _LOG_DENSITY, _ACTIVE = range(3)


@jit_loop
def _expand_decay(slowest: float) -> tuple[float, float, float]:
    """The decay of each drift, given that of the first."""
    middle = slowest**8 if slowest > 1e-8 else 0.0
    return slowest, middle, middle**8 if middle > 1e-8 else 0.0


@jit_loop
def _compute_log1p(x: float) -> float:
    """`log1p` of a non-negative `x`, in half the time."""
    return log(1 + x) if x > 1e-3 else x * (1 - x * (0.5 - x * (1 / 3 - x / 4)))


@jit_loop
def _compute_logistic(x: float) -> float:
    return 1 / (1 + exp(min(-x, 700.0)))


@jit_loop
def _compute_softplus(x: float) -> float:
    return max(x, 0.0) + log1p(exp(-abs(x)))


@jit_loop
def _mix_dropout(
    periods: Any, count: int, first_seconds: float, visit_count: int, lifecycle: Any, slope: Any
) -> tuple[float, float]:
    """The log likelihood of survival and of the `count` periods after the last visit; P(active).

    Each period gets the probability of being active in it.
    """
    shape, scale = exp(lifecycle[LOG_DROPOUT_SHAPE]), exp(lifecycle[LOG_DROPOUT_WEEKS])
    one_time = _compute_logistic(lifecycle[LOGIT_ONE_TIME])
    left = one_time * (visit_count == 1)
    total, density, survival, end_density = left, 0.0, 0.0, 1.0
    shape_slope = scale_slope = 0.0
    for period in range(count + 1):
        weeks = (periods[period, _END] - first_seconds) / SECONDS_PER_WEEK
        log_survival = -shape * _compute_log1p(weeks / scale)
        previous, survival = survival, (1 - one_time) * exp(log_survival)
        periods[period, _ACTIVE] = (previous - survival) * density
        total += (previous - survival) * density
        # The density of the data, given dropout in the middle of the next period, or none.
        half = exp(periods[period + 1, _LOG_DENSITY] / 2) if period < count else 1.0
        change = end_density * half - density
        density, end_density = end_density * half, end_density * half * half
        shape_slope += change * survival * log_survival
        scale_slope += change * survival * shape * weeks / (scale + weeks)
    active = survival * end_density
    total += active + 1e-300
    later = active / total
    for period in range(count, 0, -1):
        share = periods[period, _ACTIVE] / total
        periods[period, _ACTIVE] = later + share / 2
        later += share
    slope[LOGIT_ONE_TIME] += left / total - one_time
    slope[LOG_DROPOUT_SHAPE] += shape_slope / total
    slope[LOG_DROPOUT_WEEKS] += scale_slope / total
    return log(total), active / total


@jit_loop
def filter_customers(
    steps: Steps,
    piece_scale: float,
    inputs: FilterInputs,
    cumulative_pair: tuple[Any, Any],
    outputs: FilterOutputs,
    slopes: FilterInputs,
    tape: Any,
    periods: Any,
    workspace: Any,
    gradient: bool,
) -> None:
    """Fill `outputs`, and with `gradient` also `slopes`; `run_filter` prepares the arguments."""
    # The covariance is `excess` × `scale` on both sides, plus the drifts' stationary variances, so
    # only a visit changes the matrix. The backward pass reuses `excess` and `mean` for adjoints.
    size, (cumulative, cumulative_slope) = inputs.mean.shape[1], cumulative_pair
    excess, mean, scale = workspace[:size], workspace[size], workspace[size + 1]
    incumbent_mean, gain_slope = workspace[size + 2], workspace[size + 3]
    drift_variance, lifecycle = inputs.drift_variance, inputs.lifecycle
    starts, ends, states, strata = steps.start, steps.end, steps.state, steps.stratum
    prior_mean, mean_slope, pieces = inputs.mean, slopes.mean, steps.pieces
    has_dropout = lifecycle[LOG_DROPOUT_SHAPE] > -MAX_LOG_RATE
    for customer in range(len(prior_mean)):
        first, stop = steps.first[customer], steps.first[customer + 1]
        first_scored = steps.first_scored[customer]
        for a in range(size):
            mean[a], scale[a] = 0.0, 1.0
            for b in range(size):
                excess[a, b] = inputs.covariance[a, b]
        first_visit = last_visit = stop
        log_odds = enrolment_odds = lifecycle[LOGIT_INCUMBENT]
        total = tail = time = 0.0
        period = visit_count = 0
        for step in range(first, stop):
            row, start, end, lifts = step - first, starts[step], ends[step], steps.lifts[step]
            # A visit is scored at the preceding period's rate, so that the density sums to 1.
            decay = 1.0
            if end - start != SCORE and start != time:
                decay, time = exp((time - start) / (SECONDS_PER_DAY * DRIFT_DAYS[0])), start
                decays, totals = _expand_decay(decay), _expand_decay(decay * scale[1])
                for drift in range(3):
                    mean[1 + drift] *= decays[drift]
                    scale[1 + drift] = totals[drift]
            months, weeks, days = scale[1], scale[2], scale[3]
            tape[row, _DECAY], tape[row, _TOTAL_DECAY] = decay, months
            for a in range(size):
                drifts = months * excess[1, a] + weeks * excess[2, a] + days * excess[3, a]
                tape[row, _GAIN + a] = (excess[RATE, a] + drifts) * scale[a]
            base = inputs.state_effect[states[step]] + inputs.stratum_effect[strata[step]]
            base += prior_mean[customer, RATE]
            q, deviation = 1e-12, mean[0] + mean[1] + mean[2] + mean[3]
            for b in range(FIRST_LIFT, size if lifts else 0):
                if lifts >> (b - FIRST_LIFT) & 1:
                    base, deviation = base + prior_mean[customer, b], deviation + mean[b]
                    for a in range(size):
                        tape[row, _GAIN + a] += excess[b, a] * scale[a]
            for drift in range(3):
                tape[row, _GAIN + 1 + drift] += drift_variance[drift]
            for a in range(size if lifts else FIRST_LIFT):
                q += tape[row, _GAIN + a] * (a < FIRST_LIFT or lifts >> (a - FIRST_LIFT) & 1 != 0)
            log_rate = base + deviation + q / 2
            if log_rate > MAX_LOG_RATE:  # A line search must reject this point.
                log_rate, total = MAX_LOG_RATE, total - 1e9
            exposure = 0.0
            if end - start == SCORE:
                log_density, change = log_rate, 0.0
            elif end - start == UPDATE:
                log_density, change = 0.0, _compute_log1p(q) / q + q / (2 + 2 * q)
            else:
                for piece in range(steps.first_piece[step], steps.first_piece[step + 1]):
                    for side in range(2):
                        position = pieces[piece, side] * piece_scale
                        index = np.uint32(position)
                        low, high = cumulative[index], cumulative[index + 1]
                        exposure += (2 * side - 1) * (low + (high - low) * (position - index))
                exposure, rate = max(exposure, 0.0), exp(log_rate)
                log_density = change = -_compute_log1p(q * rate * exposure) / q
                tape[row, _DAMPED_RATE] = rate / (1 + q * rate * exposure)
                if end != periods[period, _END] and first_visit < step:
                    period += 1
                    periods[period, _END], periods[period, _LOG_DENSITY] = end, 0.0
                periods[period, _LOG_DENSITY] += log_density
            tape[row, _VARIANCE], tape[row, _EXPOSURE] = q, exposure
            tape[row, _PERIOD], tape[row, _CHANGE] = period, change

            if first_visit < step:
                tail += log_density
            else:  # An incumbent, or a dormant customer who enters with a visit.
                entry_day = min(int(time / SECONDS_PER_DAY), len(inputs.log_entry) - 1)
                log_entry = min(base + q / 2 + inputs.log_entry[entry_day], MAX_LOG_RATE)
                tape[row, _ENTRY_DAY], tape[row, _ENTRY_RATE] = entry_day, exp(log_entry)
                dormant = log_entry if end - start == SCORE else -tape[row, _ENTRY_RATE] * exposure
                log_odds += log_density - dormant
                if step < first_scored:
                    enrolment_odds = log_odds
                else:
                    total += dormant
            if end - start == SCORE and first_visit == stop:
                first_visit, incumbent = step, _compute_logistic(log_odds)
                for a in range(size):
                    incumbent_mean[a], mean[a] = mean[a], incumbent * mean[a]
                mean[RATE] += (1 - incumbent) * lifecycle[ENTRANT_SHIFT]
                mean[NOVELTY_DRIFT] += (1 - incumbent) * lifecycle[NOVELTY]
            elif end - start == UPDATE:
                total, tail, last_visit, visit_count = total + tail, 0.0, step, visit_count + 1
                period, periods[0, _END] = 0, start
                for a in range(size):
                    factor, reduction = scale[a], tape[row, _GAIN + a] / (1 + q)
                    for b in range(size):
                        excess[a, b] *= factor * scale[b]
                        excess[a, b] -= reduction * tape[row, _GAIN + b]
                scale[1] = scale[2] = scale[3] = 1.0
            for a in range(size):
                mean[a] += tape[row, _GAIN + a] * change

        incumbent, active = _compute_logistic(log_odds), 1.0
        total += _compute_softplus(log_odds) - _compute_softplus(enrolment_odds)
        if first_visit == stop:
            active, outputs.probability_dormant[customer] = incumbent, 1 - incumbent
        elif has_dropout:
            first_seconds = float(starts[first_visit])
            tail, active = _mix_dropout(
                periods, period, first_seconds, visit_count, lifecycle, slopes.lifecycle
            )
        outputs.log_likelihood[customer] = total + tail
        outputs.probability_active[customer] = active
        if not gradient:
            elapsed = max(starts[stop - 1], ends[stop - 1]) - time if stop > first else 0.0
            decays = _expand_decay(exp(-elapsed / (SECONDS_PER_DAY * DRIFT_DAYS[0])))
            for drift in range(3):
                mean[1 + drift] *= decays[drift]
                scale[1 + drift] *= decays[drift]
            for a in range(size):
                outputs.mean[customer, a] = prior_mean[customer, a] + mean[a]
                if a >= FIRST_LIFT:
                    outputs.lift_variance[customer, a - FIRST_LIFT] = excess[a, a]
                    continue
                for b in range(FIRST_LIFT):
                    stationary = drift_variance[a - 1] if a == b > RATE else 0.0
                    covariance = excess[a, b] * scale[a] * scale[b] + stationary
                    outputs.rate_covariance[customer, a, b] = covariance
            continue

        workspace[: size + 1].fill(0.0)
        odds_slope, enrolled = incumbent, _compute_logistic(enrolment_odds)
        for step in range(stop - 1, first - 1, -1):
            row, start, end, lifts = step - first, starts[step], ends[step], steps.lifts[step]
            q, exposure, change = tape[row, _VARIANCE], tape[row, _EXPOSURE], tape[row, _CHANGE]
            months, weeks, days = _expand_decay(tape[row, _TOTAL_DECAY])
            scale[1], scale[2], scale[3], projection = months, weeks, days, 0.0
            for a in range(size):
                projection += mean[a] * tape[row, _GAIN + a]
                gain_slope[a] = mean[a] * change
            if step == first_visit:
                weight_slope = -mean[RATE] * lifecycle[ENTRANT_SHIFT]
                weight_slope -= mean[NOVELTY_DRIFT] * lifecycle[NOVELTY]
                slopes.lifecycle[ENTRANT_SHIFT] += mean[RATE] * (1 - incumbent)
                slopes.lifecycle[NOVELTY] += mean[NOVELTY_DRIFT] * (1 - incumbent)
                for a in range(size):
                    weight_slope += mean[a] * incumbent_mean[a]
                    mean[a] *= incumbent
                odds_slope += weight_slope * incumbent * (1 - incumbent)
            weight, dormant_weight = 1.0, 0.0
            if step <= first_visit:
                weight = odds_slope - enrolled * (step < first_scored)
                dormant_weight = (step >= first_scored) - weight
            elif step > last_visit and has_dropout:
                weight = periods[int(tape[row, _PERIOD]), _ACTIVE]

            if end - start == SCORE:
                rate_slope, entry_slope, q_slope = weight, dormant_weight, 0.0
            elif end - start == UPDATE:
                rate_slope = entry_slope = 0.0
                q_slope = projection * (
                    (1 / (1 + q) + q / (2 + 2 * q) - change) / q + 0.5 / (1 + q) ** 2
                )
                for a in range(size):
                    product = 0.0
                    for b in range(size):
                        product += (excess[a, b] + excess[b, a]) * tape[row, _GAIN + b]
                    gain_slope[a] -= product / (1 + q)
                    q_slope += product * tape[row, _GAIN + a] / (2 * (1 + q) ** 2)
                for drift in range(1, FIRST_LIFT):
                    for a in range(size):
                        excess[drift, a] *= scale[drift]
                        excess[a, drift] *= scale[drift]
            else:
                weight, damped = weight + projection, tape[row, _DAMPED_RATE]
                entry_rate = dormant_weight * tape[row, _ENTRY_RATE] if step < first_visit else 0.0
                rate_slope, entry_slope = -weight * damped * exposure, -entry_rate * exposure
                q_slope = -weight * (change + damped * exposure) / q
                for piece in range(steps.first_piece[step], steps.first_piece[step + 1]):
                    for side in range(2):
                        position = pieces[piece, side] * piece_scale
                        index = np.uint32(position)
                        slope = (1 - 2 * side) * (weight * damped + entry_rate)
                        cumulative_slope[index] += slope * (1 - (position - index))
                        cumulative_slope[index + 1] += slope * (position - index)
            base_slope = rate_slope + entry_slope
            q_slope += base_slope / 2
            if step <= first_visit:
                slopes.log_entry[int(tape[row, _ENTRY_DAY])] += entry_slope
            slopes.state_effect[states[step]] += base_slope
            slopes.stratum_effect[strata[step]] += base_slope
            mean_slope[customer, RATE] += base_slope
            for a in range(FIRST_LIFT):
                gain_slope[a] += q_slope
                mean[a] += rate_slope
            for b in range(FIRST_LIFT, size if lifts else 0):
                if lifts >> (b - FIRST_LIFT) & 1:
                    gain_slope[b] += q_slope
                    mean[b] += rate_slope
                    mean_slope[customer, b] += base_slope
            decays = _expand_decay(tape[row, _DECAY])
            for drift in range(3):
                slopes.drift_variance[drift] += gain_slope[1 + drift]
                gain_slope[1 + drift] *= scale[1 + drift]
                mean[1 + drift] *= decays[drift]
            for a in range(size):
                slope = gain_slope[a]
                excess[RATE, a] += slope
                excess[1, a] += months * slope
                excess[2, a] += weeks * slope
                excess[3, a] += days * slope
            for b in range(FIRST_LIFT, size if lifts else 0):
                for a in range(size if lifts >> (b - FIRST_LIFT) & 1 else 0):
                    excess[b, a] += gain_slope[a]
        slopes.lifecycle[LOGIT_INCUMBENT] += odds_slope - enrolled
        for a in range(size):
            for b in range(size):
                slopes.covariance[a, b] += excess[a, b]
