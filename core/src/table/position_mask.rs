//! A set of positions within a block of ids.

/// One bit for each position. Where new and existing ids are mixed, iterating over only the new ones avoids a
/// mispredicted branch for every id.
#[derive(Clone, Copy)]
pub(crate) struct PositionMask(pub(crate) usize);

impl PositionMask {
    /// The maximum length of a block.
    pub(crate) const MAX_LEN: usize = usize::BITS as usize;

    /// The positions at which `values` equals `target`.
    #[inline(always)]
    pub(crate) fn find_equal(values: &[u32], target: u32) -> Self {
        Self(
            values
                .iter()
                .enumerate()
                .fold(0, |bits, (position, &value)| bits | usize::from(value == target) << position),
        )
    }
}

impl Iterator for PositionMask {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let position = (self.0 != 0).then(|| self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(position)
    }
}
