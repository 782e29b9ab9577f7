//! The description of a table: its settings, row layout, initial values and partition over servers.

mod context;
mod init;
mod layout;
mod lifecycle;
mod partition;
mod position_mask;
#[allow(unsafe_code)]
mod rows;
mod spec;

pub use context::{Row, RowMut, TableContext};
pub use init::{Init, RowInitializer};
pub(crate) use layout::check_shape;
pub use layout::{Content, RowLayout, Stats, digest};
pub(crate) use lifecycle::Activity;
pub use lifecycle::{AgeKey, Lifecycle, LifecycleCounters, LifecycleState, Population};
pub use partition::Partition;
pub(crate) use partition::ShardPlacement;
pub(crate) use position_mask::PositionMask;
pub use rows::RowsMut;
pub(crate) use rows::SharedRows;
pub use spec::{Keys, Split, TableSpec};

pub use crate::optim::Timeline;
