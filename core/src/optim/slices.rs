//! Applying an optimizer to the caller's own arrays.

use super::update::{Update, check_gradients};
use crate::{Result, ensure, error};

/// The number of columns of an idle row that are updated at a time, on the stack.
const IDLE_CHUNK_LEN: usize = 32;

/// Applies one step of an optimizer to arrays that the caller owns, with the kernels that a table uses.
///
/// `weights` has consecutive rows of [`Update::dim`] floats and `state` as many rows of [`Update::state_len`], which
/// [`Optimizer::initialize_state`](crate::optim::Optimizer::initialize_state) initialises. `ids` are row indices, in
/// any order, and `gradients` has one row for each.
///
/// No memory is allocated, so `ids` and `gradients` are also the workspace. On return `ids` is unchanged. The gradients
/// of a repeated id have been summed, in input order, into its first row, and its other rows are zero.
///
/// `Adam` and `Sgd` with momentum also update every other row, with a zero gradient, so a call takes time proportional
/// to `weights.len()`. A [`Table`](crate::standalone::Table) defers that work.
///
/// ```
/// use embersync_core::optim::{Sgd, Update, apply_gradients};
///
/// let mut weights = [1.0; 3];
/// apply_gradients(&Update::new(Sgd::default(), 1, 1, 0.5)?, &mut weights, &mut [], &mut [2, 0, 2], &mut [1.0; 3])?;
/// assert_eq!(weights, [0.5, 1.0, 0.0]);
/// # Ok::<(), embersync_core::Error>(())
/// ```
///
/// # Errors
/// Inconsistent lengths (`Invalid`), an id without a row (`OutOfRange`) and a gradient that is not finite (`NotFinite`)
/// change nothing. If an updated row is not finite, the error is `NotFinite` and the step has been applied.
pub fn apply_gradients(
    update: &Update<'_>,
    weights: &mut [f32],
    state: &mut [f32],
    ids: &mut [u64],
    gradients: &mut [f32],
) -> Result<()> {
    let (dim, state_len) = (update.dim(), update.state_len());
    let row_count = weights.len() / dim;
    for (parameter, len, count, width) in [
        ("weights", weights.len(), row_count, dim),
        ("state", state.len(), row_count, state_len),
        ("gradients", gradients.len(), ids.len(), dim),
    ] {
        let is_consistent = count.checked_mul(width) == Some(len) && u32::try_from(count).is_ok();
        ensure!(
            is_consistent,
            Invalid("a slice has the wrong length"),
            "{parameter} must have {count} rows of {width} floats, got {len} floats"
        );
    }
    if let Some(id) = ids.iter().find(|&&id| id >= row_count as u64) {
        return Err(error!(OutOfRange("id out of range"), "id {id} is out of range for {row_count} rows of weights"));
    }
    check_gradients(update.level(), dim, gradients)?;

    // With its input position in the low half of each id, an unstable sort keeps equal ids in input order.
    ids.iter_mut().zip(0..).for_each(|(id, position)| *id = *id << 32 | position);
    ids.sort_unstable();
    let (mut non_finite_row, mut next_row) = (None, 0);
    let mut update_row = |row: usize, gradient: Option<&[f32]>| {
        let (weights, state) = (&mut weights[row * dim..][..dim], &mut state[row * state_len..][..state_len]);
        let is_finite = match gradient {
            Some(gradient) => update.apply_to_row(weights, state, gradient),
            None => update_idle_row(update, weights, state),
        };
        non_finite_row = non_finite_row.or((!is_finite).then_some(row));
    };
    let updates_idle_rows = update.optimizer().stamp_len() > 0;
    for keys in ids.chunk_by(|first, second| first >> 32 == second >> 32) {
        let row = (keys[0] >> 32) as usize;
        if updates_idle_rows {
            (next_row..row).for_each(|idle_row| update_row(idle_row, None));
        }
        update_row(row, Some(sum_gradients(keys, dim, gradients)));
        next_row = row + 1;
    }
    if updates_idle_rows {
        (next_row..row_count).for_each(|idle_row| update_row(idle_row, None));
    }
    ids.sort_unstable_by_key(|&key| key as u32);
    ids.iter_mut().for_each(|key| *key >>= 32);
    non_finite_row.map_or(Ok(()), |row| {
        Err(error!(
            NotFinite("a row is not finite after a step"),
            "row {row} is not finite after step {}",
            update.step()
        ))
    })
}

/// Moves the gradients at the ascending positions in the low halves of `keys` into the first, and returns that row.
fn sum_gradients<'a>(keys: &[u64], dim: usize, gradients: &'a mut [f32]) -> &'a [f32] {
    let get_offset = |key: u64| key as u32 as usize * dim;
    let sum_offset = get_offset(keys[0]);
    for &key in &keys[1..] {
        let (head, tail) = gradients.split_at_mut(get_offset(key));
        head[sum_offset..][..dim].iter_mut().zip(tail).for_each(|(sum, gradient)| *sum += core::mem::take(gradient));
    }
    &gradients[sum_offset..][..dim]
}

/// Applies a zero gradient under Adam or momentum, whose columns are independent. Returns whether the row is finite.
fn update_idle_row(update: &Update<'_>, weights: &mut [f32], state: &mut [f32]) -> bool {
    let (dim, mut is_finite) = (weights.len(), true);
    for (weights, start) in weights.chunks_mut(IDLE_CHUNK_LEN).zip((0..).step_by(IDLE_CHUNK_LEN)) {
        let (len, mut chunk_state) = (weights.len(), [0.0; 2 * IDLE_CHUNK_LEN]);
        for (moments, chunk) in state.chunks_exact(dim).zip(chunk_state.chunks_exact_mut(len)) {
            chunk.copy_from_slice(&moments[start..][..len]);
        }
        is_finite &= update.apply_to_row(weights, &mut chunk_state, &[0.0; IDLE_CHUNK_LEN][..len]);
        for (moments, chunk) in state.chunks_exact_mut(dim).zip(chunk_state.chunks_exact(len)) {
            moments[start..][..len].copy_from_slice(chunk);
        }
    }
    is_finite
}
