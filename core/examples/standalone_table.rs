//! Trains and saves an Adam table on static memory, with no server and no allocator.
//!
//! `cargo test -p embersync-core --example standalone_table`

#![no_std]
use {embersync_core::standalone::*, static_cell::ConstStaticCell};

const SPEC: TableSpec = TableSpec::hashed(4).with_optimizer(Optimizer::Adam(Adam::DEFAULT), 0.1);
static ARENA: ConstStaticCell<Arena<32768>> = ConstStaticCell::new(Arena::EMPTY);

/// Moves the weights of id 7 to 1, and saves the table to `flash`.
pub fn train_and_save(flash: &mut [u8]) -> Result<()> {
    let (mut table, mut row) = (Table::new("items", TableConfig::new(SPEC, 128, 8), ARENA.take().memory())?, [0.0; 4]);
    for _ in 0..200 {
        table.pull(&[7], &mut row)?;
        table.push(&[7], &row.map(|weight| weight - 1.0)).and_then(|()| table.step())?;
    }
    table.save(flash)
}

#[test]
fn the_saved_table_has_converged() -> Result<()> {
    const CONFIG: TableConfig = TableConfig::new(SPEC, 1, 1);
    let (mut flash, mut arena, mut row) = ([0; 2048], Arena::<{ CONFIG.storage_bytes() }>::EMPTY, [0.0; 4]);
    train_and_save(&mut flash)?;
    let mut table = Table::new("items", CONFIG, arena.memory())?;
    table.load(&flash[..])?;
    table.pull(&[7], &mut row)?;
    assert_eq!(table.get_stats().step, 200);
    assert!(row.iter().all(|weight| (weight - 1.0).abs() < 1e-3), "{row:?}");
    Ok(())
}
