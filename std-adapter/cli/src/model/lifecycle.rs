//! The flags that bound the tables of ids.

use clap::{Args, value_parser};
use embersync::Lifecycle;
use serde::{Deserialize, Serialize};

const HEADING: &str = "Row lifecycle";

/// The admission, expiry and eviction of the ids that training sees. Checkpoints store them under these names.
#[derive(Args, Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LifecycleOptions {
    /// Train an id only once it has occurred in this many steps [default: 1]
    #[arg(long, value_name = "N", help_heading = HEADING, value_parser = value_parser!(u16).range(1..))]
    min_count: Option<u16>,
    /// Remove an id that has not occurred in this many steps [default: never]
    #[arg(long, value_name = "N", help_heading = HEADING, value_parser = value_parser!(u64).range(1..))]
    ttl_steps: Option<u64>,
    /// Evict the least recently seen ids beyond this number [default: no limit]
    #[arg(
        long,
        value_name = "N",
        help_heading = HEADING,
        value_parser = value_parser!(u64).range(1..),
        conflicts_with_all = ["cache_rows", "lookahead"]
    )]
    max_rows: Option<u64>,
}

impl LifecycleOptions {
    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn to_lifecycle(self) -> Lifecycle {
        Lifecycle { min_count: self.min_count.map_or(1, u32::from), ttl_steps: self.ttl_steps, max_rows: self.max_rows }
    }
}
