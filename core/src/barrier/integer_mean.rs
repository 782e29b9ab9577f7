//! The mean of integers. Their sum can overflow the element type, so it is accumulated in 128 bits.

use core::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

/// The number of bytes that are reduced at a time, which bounds the accumulators on the stack.
const BLOCK_BYTES: usize = 128;

/// The mean for one integer type. Its byte slices must be aligned for that type and hold whole elements.
#[derive(Clone, Copy, Debug)]
pub struct IntegerMean {
    add_values: fn(&mut [i128], &[u8]),
    write_quotients: fn(&[i128], usize, &mut [u8]),
}

impl IntegerMean {
    pub(super) const fn new<T: Pod + Into<i128> + TryFrom<i128>>() -> Self {
        Self {
            add_values: |sums, bytes| {
                sums.iter_mut().zip(cast_slice::<_, T>(bytes)).for_each(|(sum, &value)| *sum += value.into());
            },
            write_quotients: |sums, divisor, bytes| {
                for (mean, sum) in cast_slice_mut::<_, T>(bytes).iter_mut().zip(sums) {
                    // The conversion cannot fail, because a mean is within the range of its inputs.
                    *mean = T::try_from(sum / divisor as i128).unwrap_or(*mean);
                }
            },
        }
    }

    /// Replaces `values`, the input of one member, with the mean over `member_count` members, rounded toward zero.
    ///
    /// `visit_others` receives a byte range and a callback, and must pass that range of every other member's input to
    /// the callback. Its first error is returned.
    pub(super) fn reduce_values<E>(
        &self,
        values: &mut [u8],
        member_count: usize,
        mut visit_others: impl FnMut(Range<usize>, &mut dyn FnMut(&[u8])) -> Result<(), E>,
    ) -> Result<(), E> {
        for (index, block) in values.chunks_mut(BLOCK_BYTES).enumerate() {
            let (start, mut sums) = (index * BLOCK_BYTES, [0; BLOCK_BYTES / size_of::<u32>()]);
            (self.add_values)(&mut sums, block);
            visit_others(start..start + block.len(), &mut |other| (self.add_values)(&mut sums, other))?;
            (self.write_quotients)(&sums, member_count, block);
        }
        Ok(())
    }
}
