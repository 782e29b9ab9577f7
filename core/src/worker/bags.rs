//! Pooling rows by bag.

use fearless_simd::{Level, Simd};

use crate::simd::{PREFETCH_DISTANCE, add_row, copy_row, dispatch, find_max_abs, for_width, prefetch};
use crate::{Result, ensure};

/// The reduction that combines the rows of a bag. An empty bag yields zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pooling {
    /// The sum of the rows, in input order.
    #[default]
    Sum,
    /// The sum divided by the number of ids in the bag.
    Mean,
}

/// Reads the rows of some ids into its second argument.
#[cfg(feature = "alloc")]
type LookUpRows<'a> = dyn FnMut(&[u64], &mut [f32]) -> Result<()> + 'a;

/// The division of a call's ids into bags.
#[derive(Clone, Copy, Debug)]
pub struct Bags<'a> {
    /// Bag `b` has the ids at `offsets[b]..offsets[b + 1]`. The offsets run from 0 to the number of ids.
    pub offsets: &'a [usize],
    /// A factor for each id's row.
    pub weights: Option<&'a [f32]>,
    /// The reduction of each bag.
    pub pooling: Pooling,
}

impl Bags<'_> {
    /// Validates the offsets and weights against `id_count`, and returns the number of bags.
    pub(super) fn count_bags(&self, level: Level, id_count: usize) -> Result<usize> {
        let offsets = self.offsets;
        let spans_ids = offsets.first() == Some(&0) && offsets.last() == Some(&id_count);
        ensure!(
            spans_ids,
            Invalid("offsets must start at 0 and end at the number of ids"),
            "offsets must start at 0 and end at the number of ids, {id_count}"
        );
        ensure!(offsets.is_sorted(), Invalid, "offsets must not decrease");
        ensure!(u32::try_from(offsets.len()).is_ok(), Full, "a call has more than 2^32 bags");
        if let Some(weights) = self.weights {
            ensure!(
                weights.len() == id_count,
                Invalid("weights must have one entry per id"),
                "weights must have length {id_count}, got {}",
                weights.len()
            );
            ensure!(find_max_abs(level, weights).is_finite(), NotFinite, "a weight of an id is not finite");
        }
        Ok(offsets.len() - 1)
    }

    /// Writes each position's bag index, and the bits of the factor that scales the bag's gradient for it.
    pub(super) fn map_positions(&self, position_map: &mut [[u32; 2]]) {
        for (bag, bounds) in (0..).zip(self.offsets.windows(2)) {
            let scale = if self.pooling == Pooling::Mean { 1.0 / (bounds[1] - bounds[0]) as f32 } else { 1.0 };
            let members = &mut position_map[bounds[0]..bounds[1]];
            match self.weights {
                None => members.fill([bag, scale.to_bits()]),
                Some(weights) => {
                    let weighted = members.iter_mut().zip(&weights[bounds[0]..bounds[1]]);
                    weighted.for_each(|(member, weight)| *member = [bag, (weight * scale).to_bits()]);
                }
            }
        }
    }

    /// Writes one pooled row for each bag of `ids` to `output`, bit-identical to a pooled pull from a table with `name`
    /// and `dim`. `look_up` reads the rows of some of the ids into its second argument.
    ///
    /// # Errors
    /// `Invalid` if the bags do not divide `ids` or `output` has the wrong length, `NotFinite` for such a weight, `Full`
    /// if memory runs out, and those of `look_up`.
    #[cfg(feature = "alloc")]
    pub fn pool_lookups(
        &self,
        level: Level,
        (name, dim): (&str, usize),
        ids: &[u64],
        output: &mut [f32],
        look_up: &mut LookUpRows<'_>,
    ) -> Result<()> {
        use alloc::vec::Vec;

        /// The rows of a batch of bags stay in the CPU cache until they are pooled.
        const MAX_BATCH_FLOATS: usize = 1 << 14;
        let bag_count =
            self.count_bags(level, ids.len()).map_err(|cause| cause.context(format_args!("table {name}")))?;
        ensure!(dim > 0, Invalid, "dim must be >= 1, got 0");
        crate::table::check_shape(name, output.len(), bag_count, dim)?;
        let (mut rows, mut sources, mut offsets, mut first_bag) = (Vec::new(), Vec::new(), Vec::new(), 0);
        while first_bag < bag_count {
            let (start, ends) = (self.offsets[first_bag], &self.offsets[first_bag + 1..]);
            let batch_len = ends.partition_point(|&end| end - start <= MAX_BATCH_FLOATS / dim).max(1);
            let positions = start..ends[batch_len - 1];
            let (id_count, float_count) = (positions.len(), positions.len().saturating_mul(dim));
            let is_reserved = u32::try_from(id_count).is_ok()
                && rows.try_reserve(float_count.saturating_sub(rows.len())).is_ok()
                && sources.try_reserve(id_count.saturating_sub(sources.len())).is_ok();
            ensure!(
                is_reserved,
                Full("out of memory"),
                "out of memory: table {name} cannot pool a bag of {id_count} ids"
            );
            rows.resize(float_count.max(rows.len()), 0.0);
            sources.extend((sources.len()..id_count).map(|index| [0, index as u32]));
            offsets.clear();
            offsets.extend(self.offsets[first_bag..=first_bag + batch_len].iter().map(|offset| offset - start));
            look_up(&ids[positions.clone()], &mut rows[..float_count])?;
            let batch = Bags { offsets: &offsets, weights: self.weights.map(|weights| &weights[positions]), ..*self };
            let pooled_rows = &mut output[first_bag * dim..][..batch_len * dim];
            batch.pool_rows(level, dim, &sources[..id_count], |_| &rows, pooled_rows);
            first_bag += batch_len;
        }
        Ok(())
    }

    /// Pools rows into `output`. `sources` holds each position's server and its row index in `get_server_rows(server)`.
    pub(super) fn pool_rows<'r>(
        &self,
        level: Level,
        dim: usize,
        sources: &[[u32; 2]],
        get_server_rows: impl Fn(u32) -> &'r [f32],
        output: &mut [f32],
    ) {
        dispatch!(level, simd => for_width!(dim, |dim| {
            self.pool_rows_with(simd, dim, sources, &get_server_rows, output)
        }));
    }

    #[inline(always)]
    fn pool_rows_with<'r, S: Simd>(
        &self,
        simd: S,
        dim: usize,
        sources: &[[u32; 2]],
        get_server_rows: &impl Fn(u32) -> &'r [f32],
        output: &mut [f32],
    ) {
        let get_row = |&[server, index]: &[u32; 2]| &get_server_rows(server)[index as usize * dim..][..dim];
        for (bounds, sum) in self.offsets.windows(2).zip(output.chunks_exact_mut(dim)) {
            let members = &sources[bounds[0]..bounds[1]];
            let weights = self.weights.map(|weights| &weights[bounds[0]..bounds[1]]);
            // A small sum of a constant width stays in registers.
            let mut small_sum = [0.0; 64];
            let accumulator = if dim <= small_sum.len() { &mut small_sum[..dim] } else { &mut *sum };
            accumulator.fill(0.0);
            for (index, member) in members.iter().enumerate() {
                if let (16.., Some(upcoming)) = (dim, sources.get(bounds[0] + index + PREFETCH_DISTANCE / 2)) {
                    prefetch(get_row(upcoming));
                }
                add_row(simd, accumulator, get_row(member), weights.map(|weights| weights[index]));
            }
            if let Some(small_sum) = small_sum.get(..dim) {
                copy_row(simd, sum, small_sum);
            }
            if self.pooling == Pooling::Mean && bounds[1] - bounds[0] > 1 {
                sum.iter_mut().for_each(|value| *value /= (bounds[1] - bounds[0]) as f32);
            }
        }
    }
}
