//! A server's shard of one table, over any of the row stores that a server can use.

#[cfg(feature = "alloc")]
use alloc::boxed::Box;
use core::ops::{Deref, DerefMut, Range};
use core::task::Poll;

#[cfg(feature = "cache")]
use crate::cache_state::CacheStore;
use crate::config::ServerConfig;
use crate::memory::Memory;
use crate::optim::Update;
use crate::store::{HostStore, PinReason, RowStore, ScanFilter, ScanPage, Shard};
use crate::table::{Content, RowsMut, TableContext};
use crate::{Error, Result, ensure};

/// A user-defined row store for a server. It must hold its whole shard, and never report a batch as pending.
#[cfg(feature = "alloc")]
pub type BoxedStore = Box<dyn for<'m> RowStore<'m> + Send + Sync>;

/// Returns the empty store of a new table, or `None` for a `HostStore`. An error rejects the table's declaration.
#[cfg(feature = "alloc")]
pub type StoreFactory = Box<dyn FnMut(&TableContext<'_>) -> Result<Option<BoxedStore>> + Send + Sync>;

/// A shard, and the server's bookkeeping for it.
pub(crate) struct HostedShard<'m> {
    shard: Shard<'m, ShardStore<'m>>,
    /// The number of caches that lease the table.
    pub(super) owner_count: usize,
    /// Whether its declaration was retracted. It then only keeps the indices of later tables stable.
    pub(super) is_removed: bool,
}

impl<'m> HostedShard<'m> {
    #[inline]
    pub(super) fn new(table: TableContext<'m>, store: ShardStore<'m>, memory: &mut Memory<'m>) -> Result<Self> {
        Ok(Self { shard: Shard::new(table, store, memory)?, owner_count: 0, is_removed: false })
    }

    /// Fails if a cache leases the table, since the cache would not see a change.
    pub(super) fn check_not_leased(&self) -> Result<()> {
        let is_leased = cfg!(feature = "cache") && self.owner_count > 0;
        ensure!(
            !is_leased,
            Denied("the table is owned by the workers' caches"),
            "table {} is owned by the workers' caches",
            self.table.name
        );
        Ok(())
    }

    /// Prefixes `cause` with the table's name and the server's index.
    pub(super) fn add_error_context(&self, cause: &Error, config: &ServerConfig<'_>) -> Error {
        cause.context(format_args!("table {} on server {}", self.table.name, config.server))
    }

    /// The shard's store, if the server is a cache.
    #[cfg(feature = "cache")]
    pub(crate) fn as_cache(&self) -> Option<&CacheStore<'m>> {
        if let ShardStore::Cache(store) = &self.store { Some(store) } else { None }
    }

    /// The shard's table and store. Fails unless the server is a cache.
    #[cfg(feature = "cache")]
    pub(crate) fn get_cache_mut(&mut self) -> Result<(&TableContext<'m>, &mut CacheStore<'m>)> {
        match &mut self.shard {
            Shard { table, store: ShardStore::Cache(store), .. } => Ok((table, store)),
            Shard { table, .. } => {
                Err(crate::error!(Invalid("the table is not cached"), "table {} is not cached", table.name))
            }
        }
    }
}

impl<'m> Deref for HostedShard<'m> {
    type Target = Shard<'m, ShardStore<'m>>;

    fn deref(&self) -> &Self::Target {
        &self.shard
    }
}

impl DerefMut for HostedShard<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.shard
    }
}

/// The built-in stores are held inline, so that a server needs no allocator. Each call dispatches once.
#[allow(clippy::large_enum_variant, reason = "boxing needs an allocator")]
pub(crate) enum ShardStore<'m> {
    Host(HostStore<'m>),
    #[cfg(feature = "cache")]
    Cache(CacheStore<'m>),
    #[cfg(feature = "alloc")]
    Boxed(BoxedStore),
}

/// Defines each method as a call of the same method on the store in `self`.
macro_rules! delegate_methods {
    ($(
        fn $method:ident($self:ident: $self_type:ty $(, $argument:ident: $argument_type:ty)*) $(-> $output:ty)?;
    )+) => {$(
        #[inline]
        fn $method($self: $self_type $(, $argument: $argument_type)*) $(-> $output)? {
            match $self {
                Self::Host(store) => store.$method($($argument),*),
                #[cfg(feature = "cache")]
                Self::Cache(store) => store.$method($($argument),*),
                #[cfg(feature = "alloc")]
                Self::Boxed(store) => store.$method($($argument),*),
            }
        }
    )+};
}

#[allow(clippy::needless_arbitrary_self_type, reason = "the macro needs one form for both kinds of reference")]
impl<'m> RowStore<'m> for ShardStore<'m> {
    delegate_methods! {
        fn configure(self: &mut Self, table: &TableContext<'_>, memory: &mut Memory<'m>) -> Result<()>;
        fn row_count(self: &Self) -> usize;
        fn slot_count(self: &Self) -> usize;
        fn reserve(self: &mut Self, table: &TableContext<'_>, additional: usize, memory: &mut Memory<'m>) -> Result<()>;
        fn estimate_growth_bytes(self: &Self, additional: usize) -> usize;
        fn presize_index(self: &mut Self, row_count: usize);
        fn resolve(self: &Self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32]) -> Poll<Result<()>>;
        fn pin(self: &mut Self, reason: PinReason, ids: &[u64]) -> Result<()>;
        fn poll_pinned(self: &mut Self, table: &TableContext<'_>, reason: PinReason) -> Poll<Result<()>>;
        fn unpin(self: &mut Self, reason: PinReason);
        fn insert(
            self: &mut Self, table: &TableContext<'_>, ids: &[u64], slots: &mut [u32], memory: &mut Memory<'m>
        ) -> Result<()>;
        fn remove(self: &mut Self, table: &TableContext<'_>, ids: &[u64]) -> Result<()>;
        fn clear(self: &mut Self) -> Result<()>;
        fn gather(
            self: &Self, table: &TableContext<'_>, content: Content, ids: &[u64], slots: &[u32], output: RowsMut<'_>
        ) -> Result<()>;
        fn update(
            self: &mut Self, table: &TableContext<'_>, update: &Update<'_>, slots: &[u32], gradients: &[f32]
        ) -> Result<Option<usize>>;
        fn assign(
            self: &mut Self, table: &TableContext<'_>, content: Content, ids: &[u64], rows: &[f32],
            memory: &mut Memory<'m>
        ) -> Result<()>;
        fn finalize_drift(self: &mut Self, table: &TableContext<'_>, slots: Range<u32>) -> Result<()>;
        fn scan(self: &Self, filter: ScanFilter, cursor: u64, ids: &mut [u64]) -> Result<ScanPage>;
        fn clear_dirty(self: &mut Self, memory: &mut Memory<'m>) -> Result<()>;
    }
}
