//! Core's logging: `defmt` if that feature is enabled and the target has no operating system, and otherwise a no-op.
//!
//! Only rare events are logged, never a step. On a host, return values carry the same information.

/// Logs at a level of `defmt`, such as `log!(warn, "lost {=u32}", rank)`.
macro_rules! log {
    ($level:ident, $message:literal $(, $argument:expr)* $(,)?) => {{
        #[cfg(all(feature = "defmt", target_os = "none"))]
        defmt::$level!($message $(, $argument)*);
        #[cfg(not(all(feature = "defmt", target_os = "none")))]
        let _ = ($(&$argument,)*);
    }};
}
pub(crate) use log;
