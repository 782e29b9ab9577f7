//! The arguments of lookups and steps on the device, and the validation of their lengths.

use embersync_core::worker::Pooling;
use embersync_core::{Result, ensure};

use crate::buffer::DeviceSlice;
use crate::device::Device;
use crate::kernels::array::{Array, Matrix};
use crate::kernels::bags::BagArrays;

/// The maximum number of ids of one table in a lookup or a step, and of bags in a lookup or a push.
pub(super) const MAX_IDS: usize = 1 << 28;

/// The division of a call's ids into bags, as [`Bags`](embersync_core::worker::Bags) defines it.
#[derive(Clone, Copy, Debug)]
pub struct DeviceBags<'a> {
    /// Bag `b` has the ids at `offsets[b]..offsets[b + 1]`. The offsets run from 0 to the number of ids.
    pub offsets: DeviceSlice<'a, u64>,
    /// A factor for each id's row.
    pub weights: Option<DeviceSlice<'a, f32>>,
    /// The reduction of each bag.
    pub pooling: Pooling,
}

/// One row of floats for each id or bag of a call. Rows at addresses that are multiples of 16 are the fastest.
#[derive(Clone, Copy, Debug)]
pub struct DeviceRows<'a> {
    values: DeviceSlice<'a, f32>,
    stride: Option<usize>,
}

impl<'a> DeviceRows<'a> {
    /// Consecutive rows that fill `values`.
    pub fn packed(values: DeviceSlice<'a, f32>) -> Self {
        Self { values, stride: None }
    }

    /// Rows that start every `stride` floats from the start of `values`, such as some columns of a wider matrix.
    pub fn strided(values: DeviceSlice<'a, f32>, stride: usize) -> Self {
        Self { values, stride: Some(stride) }
    }
}

/// A lookup in one table.
#[derive(Clone, Copy, Debug)]
pub struct DevicePull<'a> {
    /// The ids, which may be unsorted and repeat.
    pub ids: DeviceSlice<'a, u64>,
    /// The bags to pool the rows into, if any.
    pub bags: Option<DeviceBags<'a>>,
    /// An id that is excluded from its bag.
    pub padding_id: Option<u64>,
    /// Whether an id without a row reads as zeros, instead of its initial values.
    pub missing_as_zeros: bool,
    /// Receives the weights.
    pub output: DeviceRows<'a>,
}

/// The gradients of one lookup.
#[derive(Clone, Copy, Debug)]
pub struct DevicePush<'a> {
    /// The ids of the lookup.
    pub ids: DeviceSlice<'a, u64>,
    /// The bags of the lookup, if any.
    pub bags: Option<DeviceBags<'a>>,
    /// An id that is excluded from its bag, and gets no gradient.
    pub padding_id: Option<u64>,
    /// The gradient of the lookup's output.
    pub gradients: DeviceRows<'a>,
}

impl<'a> DevicePull<'a> {
    /// A lookup that writes one row for each of `ids` to `output`.
    pub fn new(ids: DeviceSlice<'a, u64>, output: DeviceRows<'a>) -> Self {
        Self { ids, bags: None, padding_id: None, missing_as_zeros: false, output }
    }

    /// The push of `gradients`, which have the shape of this lookup's output.
    pub fn with_gradients(self, gradients: DeviceRows<'a>) -> DevicePush<'a> {
        DevicePush { ids: self.ids, bags: self.bags, padding_id: self.padding_id, gradients }
    }
}

/// Validates the arguments of a call in a table of `dim` on `device`, and converts them.
pub(super) fn convert_arrays(
    (device, dim): (&Device, usize),
    ids: DeviceSlice<'_, u64>,
    bags: Option<DeviceBags<'_>>,
    padding_id: Option<u64>,
    rows: DeviceRows<'_>,
) -> Result<(BagArrays, Matrix)> {
    ids.check_device(device).and(rows.values.check_device(device))?;
    let id_count = ids.len();
    let (mut row_count, mut arrays) = (id_count, BagArrays::NONE);
    (arrays.padding_id, arrays.has_padding_id) = (padding_id.unwrap_or(0), padding_id.is_some());
    if let Some(DeviceBags { offsets, weights, pooling }) = bags {
        offsets.check_device(device).and(weights.map_or(Ok(()), |weights| weights.check_device(device)))?;
        let spans_ids = offsets.len() > usize::from(id_count > 0);
        ensure!(spans_ids, Invalid, "offsets must start at 0 and end at the number of ids, {id_count}");
        let weight_count = weights.map_or(id_count, |weights| weights.len());
        ensure!(weight_count == id_count, Invalid, "weights must have length {id_count}, got {weight_count}");
        let weights = weights.map_or(Array::EMPTY, |weights| weights.array);
        arrays = BagArrays { offsets: offsets.array, weights, is_mean: pooling == Pooling::Mean, ..arrays };
        row_count = offsets.len() - 1;
    }
    let is_in_range = id_count.max(row_count) <= MAX_IDS;
    ensure!(is_in_range, Full, "a call has {id_count} ids and {row_count} rows, and the limit is {MAX_IDS}");
    let (float_count, stride) = (rows.values.len(), rows.stride.unwrap_or(dim));
    let required_len = row_count.checked_sub(1).map_or(0, |last_row| last_row.saturating_mul(stride).saturating_add(dim));
    let is_consistent = if rows.stride.is_some() { float_count >= required_len } else { float_count == required_len };
    ensure!(
        is_consistent,
        Invalid,
        "{row_count} rows of {dim} floats at a stride of {stride} were expected, not {float_count} floats"
    );
    Ok((arrays, Matrix { values: rows.values.array, stride }))
}
