//! The caller's interrupt check, which every blocking wait runs periodically.

use std::sync::Arc;
use std::time::Duration;

use crate::Result;

/// The interval at which a blocked call runs the [`Interrupt`] check.
pub(crate) const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// A check that returns an error to abort the blocked call.
pub(crate) type Interrupt = Arc<dyn Fn() -> Result<()> + Send + Sync>;
