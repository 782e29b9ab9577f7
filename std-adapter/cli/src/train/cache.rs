//! Training through the embedding cache.

use clap::{Args, value_parser};
use embersync::cache::{Cache, CacheSettings, CacheStats};
use embersync::{Job, Keys, Reduce, Result, Table};

use crate::model::Model;
use crate::report::CacheReport;

const DEFAULT_CACHE_ROWS: u32 = 1_000_000;

/// The command-line options for the cache. Either one enables it, and neither affects the trained weights.
#[derive(Args, Clone, Copy, Debug)]
pub(crate) struct CacheOptions {
    /// Cache this many rows of each table on each worker, and prefetch the others [default: no cache]
    #[arg(long, value_name = "N", help_heading = "Job", value_parser = value_parser!(u32).range(1..))]
    cache_rows: Option<u32>,
    /// Number of steps that the cache prefetches [default: 4; without --cache-rows, caches 1,000,000 rows]
    #[arg(
        long,
        value_name = "N",
        help_heading = "Job",
        value_parser = value_parser!(u16).range(0..=CacheSettings::MAX_LOOKAHEAD as i64)
    )]
    lookahead: Option<u16>,
}

impl CacheOptions {
    pub(super) fn is_enabled(self) -> bool {
        self.cache_rows.is_some() || self.lookahead.is_some()
    }
}

/// A running cache, and the cached tables that are indexed by a batch's ids.
pub(super) struct ActiveCache {
    pub(super) cache: Cache,
    pub(super) sparse_tables: Vec<Table>,
}

/// Starts and stops one worker's cache. It is stopped for evaluation, whose batches may exceed its capacity.
pub(super) struct CacheManager {
    rows: Option<u32>,
    lookahead: Option<u16>,
    active: Option<ActiveCache>,
    totals: CacheStats,
}

impl CacheManager {
    pub(super) fn new(CacheOptions { cache_rows, lookahead }: CacheOptions) -> Self {
        let rows = cache_rows.or(lookahead.map(|_| DEFAULT_CACHE_ROWS));
        Self { rows, lookahead, active: None, totals: CacheStats::default() }
    }

    /// Returns the cache for `model`, if the options enable one, and starts it if it is stopped. Dense tables that fit
    /// are cached too, so that a step needs no server.
    pub(super) fn start_cache(&mut self, job: &Job, model: &dyn Model) -> Result<Option<&ActiveCache>> {
        let (Some(rows), None) = (self.rows, &self.active) else { return Ok(self.active.as_ref()) };
        let (mut cached_tables, mut sparse_tables) = (Vec::new(), Vec::new());
        for table in model.tables() {
            match table.spec()?.keys {
                Keys::Ranged { rows: table_rows, .. } if table_rows > rows.into() => continue,
                Keys::Ranged { .. } => {}
                Keys::Hashed => sparse_tables.push(table.clone()),
            }
            cached_tables.push(table);
        }
        let settings = self
            .lookahead
            .into_iter()
            .map(usize::from)
            .fold(CacheSettings::new(rows as usize), CacheSettings::lookahead);
        Ok(Some(self.active.insert(ActiveCache { cache: job.cache(&cached_tables, settings)?, sparse_tables })))
    }

    /// Writes the cached rows back to the servers. Collective.
    pub(super) fn stop_cache(&mut self) -> Result<()> {
        let Some(ActiveCache { cache, .. }) = self.active.take() else { return Ok(()) };
        cache.finish().map(|()| self.totals = self.totals + cache.stats())
    }

    /// Stops the cache, and sums the statistics of all workers. Collective.
    pub(super) fn collect_report(mut self, job: &Job) -> Result<Option<CacheReport>> {
        self.stop_cache()?;
        let Some(rows) = self.rows else { return Ok(None) };
        let CacheStats { fast_hits, misses, bytes_fetched, bytes_written, .. } = self.totals;
        let mut sums = [fast_hits, misses, bytes_fetched + bytes_written];
        job.all_reduce(&mut sums, Reduce::Sum)?;
        let [fast_hits, misses, bytes_moved] = sums;
        Ok(Some(CacheReport {
            rows,
            hit_rate: CacheStats { fast_hits, misses, ..CacheStats::default() }.hit_rate(),
            bytes_moved,
        }))
    }
}
