//! A standalone table and `apply_gradients` compute what a job computes.

use std::mem::MaybeUninit;

use embersync::{Adam, ErrorKind, Init, Job, Optimizer, Result, Sgd, TableSpec};
use embersync_core::memory::{ALIGN, Heap, Memory};
use embersync_core::optim::{Update, apply_gradients};
use embersync_core::standalone::{Table, TableConfig};
use embersync_core::table::Content;
use embersync_tests::optimizers::list_optimizers;
use embersync_tests::random::Random;

use crate::{assert_error, list_key_space_specs, pull_rows_with_state, to_bits};

const ROW_COUNT: u64 = 40;
/// Wider than the chunks in which `apply_gradients` updates idle rows.
const DIM: usize = 37;
const INIT: Init = Init::Normal { mean: 0.0, std: 1.0 };

fn create_table(name: &str, spec: TableSpec) -> Result<Table<'static>> {
    Table::new(name, TableConfig::new(spec, ROW_COUNT as usize, 16), Memory::growable(Heap::new(1 << 26)))
}

fn read_all_rows(table: &mut Table<'_>) -> Result<Vec<u32>> {
    let mut rows = vec![0.0; ROW_COUNT as usize * table.context().layout().width(Content::WithState)];
    table.pull_content(Content::WithState, &Vec::from_iter(0..ROW_COUNT), &mut rows).map(|()| to_bits(&rows))
}

#[test]
fn results_and_snapshots_are_interchangeable_with_a_job() -> Result<()> {
    for (optimizer, index) in list_optimizers().into_iter().zip(0..) {
        let spec = list_key_space_specs(ROW_COUNT, DIM)[index % 2].init(INIT).optimizer(optimizer, 0.1);
        let (job, mut random) = (Job::builder().servers(2).local()?, Random(index as u64));
        let (reference, mut table) = (job.table("items", spec)?, create_table("items", spec)?);
        for step_index in 0..330 {
            let lr = 0.1 / (1 + step_index % 5) as f32;
            reference.set_lr(lr).and(table.set_lr(lr))?;
            for _ in 0..step_index % 3 {
                let (ids, mut gradients) = (random.sample_skewed_ids(5, ROW_COUNT), random.sample_floats(5 * DIM, 1.0));
                gradients[0] = -0.0;
                reference.push(&ids, &gradients).and(table.push(&ids, &gradients))?;
            }
            job.step().and(table.step())?;
            if step_index == 200 {
                let (snapshot, mut saved) = (job.snapshot(&reference)?, vec![0; 1 << 16]);
                table.save(&mut saved[..])?;
                job.restore(&reference, &saved)?;
                table = create_table("renamed", TableSpec { optimizer: None, ..spec })?;
                table.load(&snapshot[..])?;
            }
        }
        let expected = to_bits(&pull_rows_with_state(&reference, &Vec::from_iter(0..ROW_COUNT)));
        assert!(read_all_rows(&mut table)? == expected, "{optimizer:?}");
        assert_eq!((table.get_stats().rows, table.get_stats().step), (reference.len()?, reference.steps()?));
    }
    Ok(())
}

#[test]
fn storage_bytes_is_exact() -> Result<()> {
    for (optimizer, index) in list_optimizers().into_iter().zip(0..) {
        let spec = list_key_space_specs(ROW_COUNT, 3)[index % 2].optimizer(optimizer, 0.1);
        let config = TableConfig::new(spec, ROW_COUNT as usize, ROW_COUNT as usize);
        let mut bytes = vec![MaybeUninit::uninit(); config.storage_bytes() + ALIGN];
        let start = bytes.as_ptr().align_offset(ALIGN);
        let bytes = &mut bytes[start..][..config.storage_bytes()];
        assert_error(Table::new("items", config, Memory::lent(&mut bytes[1..])), ErrorKind::Full, "out of memory");
        let mut table = Table::new("items", config, Memory::lent(bytes))?;
        table.push(&Vec::from_iter(0..ROW_COUNT), &[0.5; 3 * ROW_COUNT as usize])?;
        table.step()?;
        table.save(&mut [0; 4096][..])?;
    }
    Ok(())
}

#[test]
fn a_rejected_call_changes_no_row() -> Result<()> {
    let mut table = create_table("items", TableSpec::hashed(1).optimizer(Adam::DEFAULT, 0.1))?;
    table.assign(Content::Weights, &Vec::from_iter(1..ROW_COUNT), &[1.0; ROW_COUNT as usize - 1])?;
    let (expected, mut saved) = (read_all_rows(&mut table)?, [0; 4096]);
    table.save(&mut saved[..])?;
    assert_error(table.push(&[1], &[1.0, 2.0]), ErrorKind::Invalid, "not 2 floats");
    assert_error(table.push(&[1, 2], &[1.0, f32::NAN]), ErrorKind::NotFinite, "row 1 of the gradients");
    assert_error(table.push(&Vec::from_iter(0..17), &[1.0; 17]), ErrorKind::Full, "16");
    assert_error(table.assign(Content::Weights, &[1], &[f32::INFINITY]), ErrorKind::NotFinite, "not finite");
    assert_error(table.assign(Content::Weights, &[1, 0, 77], &[2.0; 3]), ErrorKind::Full, "full at 40 rows");
    assert_error(table.assign(Content::Record, &[0], &[2.0; 5]), ErrorKind::Corrupt, "a record from step");
    assert_error(table.set_optimizer(Sgd::default(), 0.1), ErrorKind::Mismatch, "already has Adam");
    assert_error(table.load(&saved[..]), ErrorKind::Invalid, "needs an empty table");
    table.step()?;
    table.push(&[1, 0, 77], &[1.0; 3])?;
    assert_error(table.step(), ErrorKind::Full, "full at 40 rows");
    assert_eq!((read_all_rows(&mut table)?, table.get_stats().step), (expected.clone(), 0));

    table.clear()?;
    assert_error(table.load(&saved[..500]), ErrorKind::Corrupt, "truncated");
    table.load(&saved[..])?;
    assert_eq!(read_all_rows(&mut table)?, expected);
    Ok(())
}

#[test]
fn a_diverged_table_is_not_saved() -> Result<()> {
    let mut table = create_table("items", TableSpec::hashed(1).optimizer(Sgd::default(), 1e30))?;
    table.push(&[3], &[1e18])?;
    assert_error(table.step(), ErrorKind::NotFinite, "row 3 of table items");
    assert_error(table.save(&mut [0; 1024][..]), ErrorKind::NotFinite, "row 3 of table items");

    // Momentum overflows a row after its last update.
    let mut table = create_table("items", TableSpec::hashed(1).optimizer(Sgd { momentum: 0.9 }, 1e19))?;
    table.push(&[3], &[1e19])?;
    (0..300).try_for_each(|_| table.push(&[], &[]).and_then(|()| table.step()))?;
    assert_error(table.save(&mut [0; 4096][..]), ErrorKind::NotFinite, "not finite");
    Ok(())
}

#[test]
fn apply_gradients_matches_a_table() -> Result<()> {
    for optimizer in list_optimizers() {
        let mut table = create_table("items", TableSpec::ranged(ROW_COUNT, DIM).init(INIT).optimizer(optimizer, 0.1))?;
        let (state_len, mut random) = (optimizer.state_len(DIM), Random(3));
        let (mut weights, mut state) = (vec![0.0; ROW_COUNT as usize * DIM], vec![1.0; ROW_COUNT as usize * state_len]);
        table.pull(&Vec::from_iter(0..ROW_COUNT), &mut weights)?;
        optimizer.initialize_state(DIM, &mut state);
        for step in 1..=20 {
            let (ids, mut gradients) = (random.sample_skewed_ids(12, ROW_COUNT), random.sample_floats(12 * DIM, 1.0));
            table.push(&ids, &gradients).and_then(|()| table.step())?;
            let mut workspace_ids = ids.clone();
            apply_gradients(
                &Update::new(optimizer, DIM, step, 0.1)?,
                &mut weights,
                &mut state,
                &mut workspace_ids,
                &mut gradients,
            )?;
            assert_eq!(workspace_ids, ids);
        }
        // A table computes the idle steps of a row in closed form, which rounds differently.
        let tolerance = if optimizer.stamp_len() > 0 { 1e-5 } else { 0.0 };
        for (row, expected) in read_all_rows(&mut table)?.chunks(DIM + state_len).enumerate() {
            let actual = weights[row * DIM..][..DIM].iter().chain(&state[row * state_len..][..state_len]);
            for (actual, expected) in actual.zip(expected.iter().copied().map(f32::from_bits)) {
                assert!(
                    (actual - expected).abs() <= tolerance * expected.abs().max(1.0),
                    "{optimizer:?}: {actual} != {expected}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_load_discards_staged_gradients() -> Result<()> {
    let spec = TableSpec::hashed(1).optimizer(Sgd::default(), 1.0);
    let (mut source, mut target) = (create_table("items", spec)?, create_table("items", spec)?);
    let (mut snapshot, mut row) = ([0u8; 2048], [0.0]);
    source.assign(Content::Weights, &[7], &[0.5])?;
    source.save(&mut snapshot[..])?;
    target.push(&[7], &[1.0])?;
    target.load(&snapshot[..])?;
    target.step()?;
    target.pull(&[7], &mut row)?;
    assert_eq!((row, target.get_stats().step), ([0.5], 0));
    Ok(())
}

#[test]
fn apply_gradients_validates_its_arguments() -> Result<()> {
    let (update, mut weights) = (Update::new(Sgd { momentum: 0.5 }, 2, 1, 1e30)?, [1.0; 4]);
    let mut apply_to_row = |state: &mut [f32], id, gradient: &mut [f32]| {
        apply_gradients(&update, &mut weights, state, &mut [id], gradient)
    };
    assert_error(
        apply_to_row(&mut [0.0; 3], 0, &mut [1.0; 2]),
        ErrorKind::Invalid,
        "state must have 2 rows of 2 floats, got 3",
    );
    assert_error(apply_to_row(&mut [0.0; 4], 0, &mut [1.0; 3]), ErrorKind::Invalid, "gradients must have 1 rows");
    assert_error(apply_to_row(&mut [0.0; 4], 2, &mut [1.0; 2]), ErrorKind::OutOfRange, "id 2");
    assert_error(apply_to_row(&mut [0.0; 4], 0, &mut [1.0, 1e20]), ErrorKind::NotFinite, "row 0 of the gradients");
    assert_error(
        apply_to_row(&mut [0.0; 4], 1, &mut [1e18, 0.0]),
        ErrorKind::NotFinite,
        "row 1 is not finite after step 1",
    );
    assert_eq!(weights, [1.0, 1.0, f32::NEG_INFINITY, 1.0]);
    assert_error(Update::new(Adam::DEFAULT, 2, 0, 0.1), ErrorKind::Invalid, "got 2 and 0");
    assert_error(Update::new(Optimizer::Custom(1), 2, 1, 0.1), ErrorKind::Invalid, "with_custom_optimizer");
    Ok(())
}

#[test]
fn the_docs_quote_the_tested_examples() {
    let sources = [
        include_str!("../../../core/examples/standalone_table.rs"),
        include_str!("../../../core/examples/custom_store.rs"),
    ];
    let blocks = include_str!("../../../docs/storage.md").split("```rs\n").skip(1);
    let blocks = Vec::from_iter(blocks.map(|block| block.split("```").next().unwrap()));
    assert!(blocks.len() == 3 && blocks.iter().all(|block| sources.iter().any(|source| source.contains(block))));
    let code_line_count = blocks[0].lines().filter(|line| !line.is_empty() && !line.starts_with("//")).count();
    assert!(blocks[0].starts_with("#![no_std]") && code_line_count <= 12, "{code_line_count} lines");
}
