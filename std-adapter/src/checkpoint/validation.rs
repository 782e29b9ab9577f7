//! Checks that the rows being saved can be loaded and used.

use embersync_core::checkpoint::{Decoder, TableHeader};
use embersync_core::memory::Memory;

use crate::{ErrorKind, Level, Result, error, huge_pages};

/// Validates the records of one table.
pub(crate) struct RowValidator<'a> {
    header: &'a TableHeader,
    decoder: Decoder<'static>,
    level: Level,
}

impl<'a> RowValidator<'a> {
    /// `learning_rates` are all rates of the timeline in `header`.
    pub(crate) fn new(header: &'a TableHeader, learning_rates: &[f32]) -> Result<Self> {
        let (level, mut memory) = (Level::new(), Memory::growable(huge_pages::create_inheritable_heap()));
        Ok(Self { header, decoder: Decoder::new(header, learning_rates, level, &mut memory)?, level })
    }

    pub(crate) fn header(&self) -> &'a TableHeader {
        self.header
    }

    /// Returns the largest absolute value among the weights and state of `records`, or 0 if they have no stamp.
    pub(crate) fn find_max_magnitude(&self, records: &[f32]) -> f32 {
        let layout = self.header.layout;
        if layout.stamp == 0 {
            return 0.0;
        }
        // Non-negative floats have the same order as their bits, whose maximum the compiler can vectorize.
        let find_max_bits = |record: &[f32]| {
            record[..layout.dim + layout.state].iter().fold(0, |max_bits, value| value.abs().to_bits().max(max_bits))
        };
        f32::from_bits(records.chunks_exact(self.header.width()).map(find_max_bits).max().unwrap_or(0))
    }

    /// Checks that a load accepts `records`, and that their weights stay finite when the pending idle steps are
    /// applied. It overwrites `records`.
    pub(super) fn check_records(&self, ids: &[u64], records: &mut [f32]) -> Result<()> {
        let make_error = |index: Option<usize>| {
            let row = index.map_or_default(|index| format!(" {}", ids[index]));
            error!(NotFinite, "cannot save table {}: row{row} is not finite", self.header.name)
        };
        let (layout, width) = (self.header.layout, self.header.width());
        self.header.check_rows(self.level, ids, records).map_err(|cause| match cause.kind() {
            ErrorKind::NotFinite => {
                make_error(records.chunks(width).position(|record| !are_finite(&record[..layout.dim + layout.state])))
            }
            _ => cause,
        })?;
        // A record without a stamp is already up to date.
        if layout.stamp > 0 {
            let weights = self.decoder.decode_weights(records)?;
            if !are_finite(weights) {
                return Err(make_error(weights.chunks(layout.dim).position(|row| !are_finite(row))));
            }
        }
        Ok(())
    }
}

/// Whether all `values` are finite. It has no early exit, so that the compiler can vectorize it.
fn are_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |are_finite, value| are_finite & value.is_finite())
}
