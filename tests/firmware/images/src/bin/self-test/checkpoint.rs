//! Saves a table to bytes, restores it in another job, and resumes training.

use core::ops::Range;

use embersync_core::checkpoint::{Blocking, Transfer, TransferBuffer};
use embersync_core::table::TableSpec;
use embersync_core::worker::Call;
use embersync_core::{Result, ensure};
use embersync_training::{
    Batch, DIM, STEP_COUNT, TABLE_NAMES, TABLES, compute_digest, get_learning_rate, reject_wait, run_local_job,
};

/// Loads the table from `stored` if there is one, trains it for `steps`, and saves it to `output`. Returns its digest
/// and the saved length.
fn train_and_save(
    spec: &TableSpec,
    stored: Option<&[u8]>,
    steps: Range<u64>,
    mut output: &mut [u8],
) -> Result<(u64, usize)> {
    run_local_job(|worker, ports| {
        let table = worker.declare("t", spec)?.wait(ports, reject_wait)?;
        let buffer = &mut TransferBuffer { ids: &mut [0; 4], floats: &mut [0.0; 16 * DIM] };
        if let Some(stored) = stored {
            Transfer { worker, runner: &mut Blocking(ports, reject_wait), table }.load(stored, buffer)?;
        }
        for step in steps {
            worker.set_lr(table, get_learning_rate(step))?;
            Batch::for_step(step).train::<DIM, _>(worker, table, ports, reject_wait)?;
        }
        let capacity = output.len();
        Transfer { worker, runner: &mut Blocking(ports, reject_wait), table }.save(&mut output, buffer)?;
        Ok((compute_digest(worker, table, ports, reject_wait)?, capacity - output.len()))
    })
}

pub(crate) fn test_checkpoints() -> Result<()> {
    let (flash, scratch) = (&mut [0; 4096], &mut [0; 4096]);
    for (name, spec) in TABLE_NAMES.into_iter().zip(&TABLES) {
        let (expected_digest, _) = train_and_save(spec, None, 0..STEP_COUNT, scratch)?;
        let (_, len) = train_and_save(spec, None, 0..STEP_COUNT / 2, flash)?;
        let (resumed_digest, _) = train_and_save(spec, Some(&flash[..len]), STEP_COUNT / 2..STEP_COUNT, scratch)?;
        ensure!(resumed_digest == expected_digest, Mismatch, "{name} has another digest after resuming");
        flash[len / 2] ^= 1;
        ensure!(
            train_and_save(spec, Some(&flash[..len]), 0..0, scratch).is_err(),
            Mismatch,
            "{name} was loaded from corrupt bytes"
        );
    }
    defmt::info!("checkpoints: {=usize} tables resume with bit-identical results", TABLES.len());
    Ok(())
}
