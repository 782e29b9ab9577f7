//! Parses batches on a background thread, ahead of the trainer.

use std::thread;
use std::time::Duration;

use embersync::channel::Channel;
use embersync::{Result, error};

use super::cache::ActiveCache;
use crate::data::{BatchReader, Rows};

/// Equal to a job's default wait timeout.
const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_CHANNEL_DEPTH: usize = 1024;

/// Passes each batch of `reader`, starting at `first_step`, through the data channel `channel_name` to `consume_batch`.
/// If there is a `cache`, it prefetches the batches' rows.
pub(super) fn process_batches(
    channel_name: &str,
    mut reader: BatchReader<'_>,
    first_step: u64,
    cache: Option<&ActiveCache>,
    mut consume_batch: impl FnMut(&Rows) -> Result<()>,
) -> Result<()> {
    let step_count = reader.step_count().saturating_sub(first_step);
    if step_count == 0 {
        return Ok(());
    }
    // The loader produces no batch while it parses a shuffle window, so the channel must buffer a whole window.
    let lookahead = cache.map_or(0, |active| active.cache.lookahead());
    let depth = (reader.batches_per_window() + 2).min(MAX_CHANNEL_DEPTH) + lookahead;
    let (loader, trainer) = Channel::open(channel_name, depth, step_count, Rows::default)?;
    // The trainer moves into the scope so that an error drops it, which stops the loader before it is joined.
    thread::scope(move |scope| {
        let trainer = trainer;
        let load_batches = move || {
            loader.run(|loader| {
                reader.skip_batches(first_step)?;
                (0..step_count).try_for_each(|_| {
                    let mut batch = loader.reserve(TIMEOUT)?;
                    reader.fill_batch(&mut batch)?;
                    batch.offer();
                    Ok(())
                })
            });
        };
        thread::Builder::new()
            .spawn_scoped(scope, load_batches)
            .map_err(|cause| error!(Io, "cannot start the loader thread: {cause}"))?;
        let mut feed = cache.map(|ActiveCache { cache, sparse_tables }| {
            cache
                .feed(&trainer, |rows: &Rows, ids| sparse_tables.iter().try_for_each(|table| ids.add(table, &rows.ids)))
        });
        while let Some(batch) = feed.as_mut().map_or_else(|| trainer.begin(TIMEOUT), |feed| feed.begin(TIMEOUT))? {
            consume_batch(&batch)?;
        }
        Ok(())
    })
}
