//! `Debug` for types that hold bulk data or values of unconstrained type parameters.

/// Implements `Debug` with only the listed fields: `impl_debug!([T] Queue<'_, T> { name, len })`.
macro_rules! impl_debug {
    ([$($generics:tt)*] $name:ident $(<$($argument:tt),+>)? { $($field:ident),* }) => {
        impl<$($generics)*> core::fmt::Debug for $name $(<$($argument),+>)? {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &self.$field))*.finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use impl_debug;
