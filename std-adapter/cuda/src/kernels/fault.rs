//! The error flag, through which kernels reject a step without the host.

use super::array::Array;

/// The first error since the host cleared the flag. While it is set, no kernel changes a table.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Fault {
    /// 0, or a [`FaultKind`].
    pub(crate) kind: u32,
    /// The index of the table on its server.
    pub(crate) table: u32,
    pub(crate) value: u64,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum FaultKind {
    /// The value is an id outside a ranged table.
    IdOutOfRange = 1,
    /// The value is the index of an offset that is out of order.
    InvalidOffset,
    GradientNotFinite,
    /// The value is the number of new rows, for which the table has no capacity.
    TableFull,
}

/// One table's access to the flag.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct FaultFlag {
    /// One element.
    pub(crate) fault: Array<Fault>,
    pub(crate) table: u32,
}

impl FaultFlag {
    /// Sets the flag, unless it is set.
    #[inline(always)]
    pub(super) fn raise(&self, kind: FaultKind, value: u64) {
        let words = self.fault.cast::<u32>();
        if words.compare_and_swap(0, 0, kind as u32) == 0 {
            words.write(1, self.table);
            self.fault.cast::<u64>().write(1, value);
        }
    }

    /// Whether an earlier kernel set the flag.
    #[inline(always)]
    pub(super) fn is_set(&self) -> bool {
        self.fault.cast::<u32>().read(0) != 0
    }
}
