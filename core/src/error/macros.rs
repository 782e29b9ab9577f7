//! The macros that build and return errors.

/// Builds an [`Error`](crate::Error) from the name of an [`ErrorKind`](crate::ErrorKind) and a format string.
///
/// ```
/// let error = embersync_core::error!(Invalid, "dim must be positive, got {}", 0);
/// # #[cfg(feature = "error-details")]
/// assert_eq!(error.to_string(), "dim must be positive, got 0");
/// ```
///
/// Formatting needs the feature `error-details`. Without it the message is the first of these that exists:
///
/// 1. A summary in parentheses after the kind, as in `error!(Full("shard is full"), "shard is full at {rows} rows")`.
/// 2. The format string, if it has no placeholder.
/// 3. The kind's [`description`](crate::ErrorKind::description).
#[macro_export]
macro_rules! error {
    ($kind:ident($summary:literal), $($message:tt)+) => {
        $crate::__new_error!($kind, $summary, $($message)+)
    };
    ($kind:ident, $format:expr $(, $($argument:tt)*)?) => {
        $crate::__new_error!($kind, $format, $format $(, $($argument)*)?)
    };
}

#[cfg(feature = "error-details")]
#[doc(hidden)]
#[macro_export]
macro_rules! __new_error {
    ($kind:ident, $summary:expr, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

#[cfg(not(feature = "error-details"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __new_error {
    ($kind:ident, $summary:expr, $($message:tt)+) => {{
        // This type-checks the arguments and marks them as used, and generates no code.
        if false {
            let _ = format_args!($($message)+);
        }
        const { $crate::Error::from_summary($crate::ErrorKind::$kind, $summary) }
    }};
}

/// Returns an [`error!`](crate::error!) from the enclosing function unless the condition is true.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error!($($error)+).into()),
        }
    };
}
